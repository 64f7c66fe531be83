"""On the real engine, a reply from any cache has the logits of a cold run."""

import random
import time

import pytest

from llamaserve.core.jobs import Ending
from llamaserve.core.sampling import Sampling
from llamaserve.llama.state_key import state_key
from llamaserve.worker import generation
from tests.release.stored import write_cached_model
from tests.support.random_models import CLOSER, OPENER, write_random_model
from tests.support.running import job_of, running
from tests.support.server import wait_until

TOLERANCE = 0.01  # kernels round differently by batch size; a wrong context moves logprobs far more


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "model.gguf", request.param)


def turn(seed, length=300):
    return [OPENER, *random.Random(seed).choices(range(97, 123), k=length), CLOSER]


def job(*turns, id=0, max_tokens=12, prediction=()):
    return job_of(
        id=id,
        prompt=[*(token for turn in turns for token in turn), OPENER, 10],
        max_tokens=max_tokens,
        sampling=Sampling(temperature=0),
        logit_bias=dict.fromkeys([*range(128, 256), OPENER, CLOSER], -100),
        ending=Ending(frozenset([OPENER, CLOSER])),
        top_logprobs=3,
        loop_guard=False,
        prediction=prediction,
    )


def ids(reply):
    return [token.id for token in reply.logprobs]


def cold(model, job):
    with running(model, speculation=False) as engine:
        return engine.reply(job)


def assert_same(reply, expected):
    assert len(reply.logprobs) == len(expected.logprobs) > 0
    for got, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert got.logprob == pytest.approx(wanted.logprob, abs=TOLERANCE)
        if got.id != wanted.id:
            return  # a near-tie, after which the replies may differ


def test_the_comparison_notices_another_conversation_s_cache(model):
    with pytest.raises(AssertionError):
        assert_same(cold(model, job(turn(1), turn(3))), cold(model, job(turn(2), turn(3))))


def test_a_follow_up_turn(model):
    with running(model) as engine:
        answer = [OPENER, 10, *ids(engine.reply(job(turn(1), turn(2)))), CLOSER]
        reply = engine.reply(follow_up := job(turn(1), turn(2), answer, turn(3)))
    assert reply.finish.usage.cached_tokens > 604
    assert_same(reply, cold(model, follow_up))


@pytest.mark.parametrize("place", [5, 150, 980])
def test_an_edited_turn(model, place):
    edited = [*turn(3, 1000)[:place], 65, CLOSER]
    with running(model) as engine:
        engine.reply(job(turn(1), turn(2), turn(3, 1000), max_tokens=100))
        reply = engine.reply(job(turn(1), turn(2), edited))
    assert reply.finish.usage.cached_tokens >= 604
    assert_same(reply, cold(model, job(turn(1), turn(2), edited)))


def test_requests_that_share_a_prefix(model):
    jobs = [job(turn(1, 700), turn(id, 5), id=id) for id in range(2, 6)]
    with running(model) as engine:
        replies = engine.together(jobs)
    assert [reply.finish.usage.cached_tokens >= 700 for reply in replies] == [False, True, True, True]
    for sent, reply in zip(jobs, replies, strict=True):
        assert_same(reply, cold(model, sent))


def test_a_conversation_back_from_ram(model):
    with running(model, parallel=1) as engine:
        engine.reply(job(turn(1), turn(2)))
        engine.reply(job(turn(7)))
        reply = engine.reply(job(turn(1), turn(3, 5)))
    assert reply.finish.usage.cached_tokens >= 302
    assert_same(reply, cold(model, job(turn(1), turn(3, 5))))


def test_a_conversation_back_from_disk_after_a_restart(model, tmp_path):
    cached = []
    for _ in range(2):
        with running(model, disk_cache=tmp_path, disk_cache_bytes=2**30) as engine:
            reply = engine.reply(job(turn(1), turn(2)))
        cached.append(reply.finish.usage.cached_tokens)
    assert cached[0] == 0 and cached[1] >= 604
    assert_same(reply, cold(model, job(turn(1), turn(2))))


def test_a_replaced_model_file_does_not_use_the_old_one_s_cache(tmp_path):
    for seed in range(2):
        model = write_random_model(tmp_path / "model.gguf", "llama", seed=seed)
        with running(model, disk_cache=tmp_path / "cache", disk_cache_bytes=2**30) as engine:
            assert engine.reply(job(turn(1))).finish.usage.cached_tokens == 0


@pytest.mark.parametrize("saved_by_the_first_release", [False, True])
def test_a_replaced_second_part_does_not_use_the_old_one_s_cache(tmp_path, monkeypatch, saved_by_the_first_release):
    def cached():
        with running(first, disk_cache=tmp_path / "cache", disk_cache_bytes=2**30) as engine:
            return engine.reply(job(turn(1))).finish.usage.cached_tokens

    first, second = write_cached_model(tmp_path, "llama", split=True)
    with monkeypatch.context() as patch:
        if saved_by_the_first_release:
            patch.setattr(generation, "state_key", lambda options, **_: state_key(options, first_part_only=True))
        assert [cached(), cached()] == [0, 303]
    wait_until(lambda: time.time() > max(path.stat().st_mtime for path in tmp_path.glob("cache/*")) + 0.05)
    second.write_bytes(second.read_bytes()[:-4] + bytes(4))
    assert cached() == 0


@pytest.mark.parametrize("ram", [0, 2**30])
def test_replies_that_pause_for_each_other(model, ram):
    jobs = [job(turn(id, 100), id=id, max_tokens=300) for id in range(4)]
    with running(model, context=512, ram_cache_bytes=ram) as engine:
        replies = engine.together(jobs)
    for sent, reply in zip(jobs, replies, strict=True):
        assert_same(reply, cold(model, sent))


def test_drafts_that_are_partly_wrong(model):
    expected = cold(model, job(turn(1), max_tokens=600))
    prediction = [65 if index % 23 == 22 else token for index, token in enumerate(ids(expected))]
    with running(model) as engine:
        reply = engine.reply(job(turn(1), max_tokens=600, prediction=prediction))
    assert_same(reply, expected)
