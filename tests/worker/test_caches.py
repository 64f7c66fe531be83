"""On the real engine, a reply from any cache has the logits of a cold run."""

from dataclasses import replace
from functools import partial

import gguf
import pytest

from llamaserve.core.jobs import Prompt
from llamaserve.core.wire import ReadAhead
from llamaserve.llama.backend import LlamaBackend
from tests.support.conversations import assert_same, cold, ids, job, turn
from tests.support.random_models import CLOSER, OPENER, write_random_model
from tests.support.running import drain, running


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("random") / "model.gguf", request.param)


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


def test_a_replaced_second_part_does_not_use_the_old_one_s_cache(tmp_path, monkeypatch):
    def cached():
        with running(first, disk_cache=tmp_path / "cache", disk_cache_bytes=2**30) as engine:
            return engine.reply(job(turn(1))).finish.usage.cached_tokens

    monkeypatch.setattr(gguf, "GGUFWriter", partial(gguf.GGUFWriter, split_max_tensors=12))
    write_random_model(tmp_path / "m.gguf", "llama")
    first, second = sorted(tmp_path.glob("m-*.gguf"))
    assert [cached(), cached()] == [0, 303]
    second.write_bytes(second.read_bytes()[:-4] + bytes(4))
    assert cached() == 0


@pytest.mark.slow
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


def asked_about(document, question):
    return job(turn(1, 20), [*document[:-1], *question.encode(), CLOSER])


def test_a_second_and_a_third_question_on_one_document(model):
    jobs = [asked_about(turn(2, 1200), text) for text in ("What is this?", "What is its title?", "Summarise it.")]
    with running(model) as engine:
        replies = list(map(engine.reply, jobs))
    _, second, third = (reply.finish.usage.cached_tokens / reply.finish.usage.prompt_tokens for reply in replies)
    assert second > 0.7 and third > 0.95
    for sent, reply in zip(jobs, replies, strict=True):
        assert_same(reply, cold(model, sent))


def test_a_new_chat_finds_the_system_prompt_without_markers_and_without_a_copy(model, monkeypatch):
    def chat(seed):
        sent = job(turn(1)[1:-1], turn(seed, 700)[1:-1])
        return replace(sent, prompts=(replace(sent.prompts[0], preamble=300),))

    saved, save = [], LlamaBackend.save
    with running(model, ram_cache_bytes=0) as engine:
        engine.reply(chat(2))
        monkeypatch.setattr(LlamaBackend, "save", lambda *given, **how: saved.append(how) or save(*given, **how))
        other, again = engine.together([chat(3), replace(chat(2), id=1)])
    assert other.finish.usage.cached_tokens >= 299 and again.finish.usage.cached_tokens > 990
    assert all(how == {"partial": True} for how in saved)
    assert_same(other, cold(model, chat(3)))
    assert_same(again, cold(model, chat(2)))


def read_ahead(engine, first, *turns, keeps_reply=False):
    opening = Prompt(tuple(token for each in turns for token in each), add_bos=False)
    engine.scheduler.read_ahead(engine.preparer.next_prompt(ReadAhead(first.id, opening, keeps_reply)))


@pytest.mark.parametrize("steps", [1, 1000])
def test_a_follow_up_after_reading_ahead_whole_or_interrupted(model, steps, monkeypatch):
    monkeypatch.setattr("llamaserve.scheduler.caching.read_ahead.max_step_size", lambda *_: 64)
    with running(model) as engine:
        engine.reply(first := job(turn(1), turn(2), max_tokens=100))
        read_ahead(engine, first, turn(1), turn(2), turn(3), [OPENER, 10])
        while steps and engine.scheduler.has_work:
            steps -= not engine.scheduler.step()
        reply = engine.reply(follow_up := job(turn(1), turn(2), turn(3), turn(4, 9), id=1))
        assert not drain(engine.scheduler)
    assert reply.finish.usage.cached_tokens in (range(907, 908) if steps else range(604 + 64, 700))
    assert_same(reply, cold(model, follow_up))


@pytest.mark.parametrize("ram", [0, 2**30])
def test_a_client_that_sends_the_reply_back_as_it_was_loses_nothing(model, ram):
    with running(model, ram_cache_bytes=ram) as engine:
        answer = [OPENER, 10, *ids(engine.reply(first := job(turn(1), turn(2), max_tokens=100))), CLOSER]
        read_ahead(engine, first, turn(1), turn(2), turn(3), keeps_reply=True)
        drain(engine.scheduler)
        reply = engine.reply(follow_up := job(turn(1), turn(2), answer, turn(4, 9)))
    assert reply.finish.usage.cached_tokens >= 700
    assert_same(reply, cold(model, follow_up))


def test_reading_ahead_evicts_no_other_conversation(model):
    with running(model, context=1024, ram_cache_bytes=0) as engine:
        engine.reply(job(turn(7), turn(8, 5)))
        engine.reply(first := job(turn(1), turn(2, 5), id=1))
        read_ahead(engine, first, turn(1), turn(2, 5), turn(3, 600))
        drain(engine.scheduler)
        assert engine.reply(job(turn(7), turn(8, 5))).finish.usage.cached_tokens > 300
