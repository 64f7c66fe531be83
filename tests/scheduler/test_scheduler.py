import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.core.jobs import Ending
from tests.support.fake_engine import LETTERS, MARKER, FakeBackend, FakeEngine
from tests.support.running import Gathered, drain, job_of

MEMORIES = ["plain", "window", "recurrent"]


def letters(seed, count):
    return random.Random(seed).choices(LETTERS, k=count)


def job(id, prompt, max_tokens=8):
    return job_of(id=id, prompt=prompt, max_tokens=max_tokens, ending=Ending(frozenset([MARKER])))


def run(engine, *jobs):
    engine.add(*jobs)
    replies = drain(engine.scheduler)
    return [replies[job.id] for job in jobs]


def alone(job, context):
    return run(FakeEngine(FakeBackend(context=context, slots=1), store_bytes=0, speculate=False), job)[0]


turns = st.lists(st.integers(0, 2), min_size=1, max_size=3)
requests = st.tuples(turns, st.integers(0, 90), st.integers(0, 40), st.none() | st.integers(1, 30))


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=250)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.sampled_from(MEMORIES),
    st.sampled_from([160, 300, 4096]),
    st.integers(1, 4),
    st.sampled_from([0, 400, 10**6]),
    st.booleans(),
)
def test_speculation_sharing_and_pausing_never_change_a_reply(requests, memory, context, slots, store, speculate):
    engine = FakeEngine(FakeBackend(memory, context, slots), store, speculate)
    jobs, arrivals, cancels, replies = [], defaultdict(list), defaultdict(set), defaultdict(Gathered)
    for id, (turns, limit, arrival, patience) in enumerate(requests):
        jobs.append(job(id, [token for turn in turns for token in (MARKER, *letters(turn, 45))], limit))
        arrivals[arrival].append(jobs[-1])
        if patience:
            cancels[arrival + patience].add(id)

    for step in range(3000):
        engine.add(*arrivals[step])
        for id in cancels[step]:
            engine.scheduler.cancel(id)
        for output in engine.scheduler.step() if engine.scheduler.has_work else []:
            replies[output.job].add(output)

    assert not engine.scheduler.has_work
    for sent, (*_, patience) in zip(jobs, requests, strict=True):
        expected, got = alone(sent, context), replies[sent.id]
        if patience and not got.finish:
            assert expected.text.startswith(got.text)
        else:
            assert (got.text, got.finish.cause) == (expected.text, expected.finish.cause)


@pytest.mark.parametrize("memory", MEMORIES)
def test_requests_that_arrive_together_read_their_common_prefix_once(memory):
    engine = FakeEngine(FakeBackend(memory), speculate=False)
    replies = run(engine, *(job(id, [*letters(0, 500), 1 + id, 9], 1) for id in range(4)))
    assert engine.backend.tokens_decoded < 520
    assert [reply.finish.usage.cached_tokens > 490 for reply in replies] == [False, True, True, True]


@pytest.mark.parametrize("memory", MEMORIES)
def test_an_evicted_conversation_comes_back_from_the_store(memory):
    engine = FakeEngine(FakeBackend(memory, slots=1))
    for id in range(3):
        run(engine, job(id, [*letters(id, 200), MARKER, 1]))
    (reply,) = run(engine, job(9, [*letters(0, 200), MARKER, 2, 2]))
    assert reply.finish.usage.cached_tokens == 201


def test_the_next_slot_to_be_evicted_is_saved_beside_a_long_prefill():
    engine = FakeEngine(FakeBackend(slots=2))
    for id in range(3):
        run(engine, job(id, letters(id, 300)))
    saves = engine.backend.saves
    assert run(engine, job(9, letters(0, 300)))[0].finish.usage.cached_tokens == 299
    assert engine.backend.saves == saves


def test_a_stream_never_waits_for_a_save_that_is_not_needed_yet():
    engine = FakeEngine(FakeBackend(slots=3))
    run(engine, job(0, letters(0, 300)))
    engine.add(job(1, [1], 200))
    engine.scheduler.step()
    saves = engine.backend.saves
    assert len(run(engine, job(2, letters(2, 300)))[0].text) == 8
    assert engine.backend.saves == saves


def test_the_store_forgets_the_oldest_beyond_its_size():
    engine = FakeEngine(FakeBackend(slots=1), store_bytes=1000)
    for id in range(4):
        run(engine, job(id, letters(id, 200)))
    cached = [run(engine, job(id, letters(id, 200)))[0].finish.usage.cached_tokens for id in (2, 0)]
    assert cached[0] == 199 and cached[1] < 10


def test_a_preempted_reply_resumes_without_prefilling_anything_again():
    engine = FakeEngine(FakeBackend(context=300), speculate=False)
    replies = run(engine, *(job(id, [1 + id, *letters(id, 49)], 200) for id in range(3)))
    assert [len(reply.text) for reply in replies] == [200] * 3
    assert engine.backend.tokens_decoded < 3 * 250 + 100


def test_a_cancelled_job_frees_its_slot_at_once_and_keeps_its_prefix():
    engine = FakeEngine(FakeBackend(slots=1))
    engine.add(job(1, letters(1, 1000)))
    engine.scheduler.step()
    engine.scheduler.cancel(1)
    assert not engine.scheduler.has_work
    assert run(engine, job(2, letters(1, 1000)))[0].finish.usage.cached_tokens == engine.backend.max_batch


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_short_match_in_a_state_too_large_to_restore_delays_nobody(memory):
    engine = FakeEngine(FakeBackend(memory, context=1000, slots=2), speculate=False)
    system = [*letters(0, 50), MARKER]
    for id in (1, 2, 3):
        run(engine, job(id, [*(system if id == 1 else [id]), *letters(id, 600)]))
    engine.add(job(4, [*(system if memory != "plain" else [9]), *letters(4, 550)], 300))
    while not engine.scheduler.step():
        pass
    engine.add(job(5, [*system, 7], 1))
    assert 5 in [output.job for _ in range(3) for output in engine.scheduler.step()]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    engine = FakeEngine(FakeBackend(), speculate=False)
    engine.add(job(0, letters(0, 500), 1), *(job(id, [id, *letters(id, 100)], 1) for id in range(1, 90)))
    assert list(drain(engine.scheduler)).index(0) < 45


def test_a_limit_of_zero_only_reads_the_prompt():
    (reply,) = run(FakeEngine(FakeBackend()), job(1, letters(1, 50), 0))
    assert (reply.text, reply.finish.cause, reply.finish.usage.completion_tokens) == ("", "max_tokens", 0)
