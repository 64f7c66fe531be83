"""On the real engine, the logits after a picture are those of the engine's own helpers, however they were reached."""

import ctypes
import os
import threading
from contextlib import closing

import llama_cpp
import numpy as np
import pytest
from llama_cpp import mtmd_cpp as mtmd

from llamaserve.core.errors import BadModelFile, ContextOverflow, DoesNotFit
from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import Ending, Job, Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.sampling import Sampling
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import load
from llamaserve.llama.projector import Projector
from llamaserve.scheduler.step_costs import StepCosts
from tests.support.conversations import MOST_DIVERGENCE, divergence, logprobs_by_id
from tests.support.projectors import KINDS, MARKERS, noise, picture_of, write_projector, write_seeing_model
from tests.support.random_models import CLOSER, OPENER, TOKENS, write_random_model
from tests.support.running import running

pytestmark = pytest.mark.slow

TOLERANCE = 0.01
VOCABULARY = len(TOKENS) + len(MARKERS)
SYSTEM = "<|im_start|>system\n" + "Look closely, and say what you see. " * 2 + "<|im_end|>\n<|im_start|>user\n"
ASK = "<|im_end|>\n<|im_start|>assistant\n"
CAT, DOG, WIDE = noise(1), noise(2), noise(3, (200, 56))
QUESTION = SYSTEM, CAT, "What?" + ASK


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return write_seeing_model(tmp_path_factory.mktemp("seeing"), request.param)


@pytest.fixture
def encodes(monkeypatch):
    """The tiles that the projector was asked to encode."""
    asked, encode = [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda *given: asked.append(given[2]) or encode(*given))
    return asked


def job(*parts, max_tokens=1, **fields):
    prompt = Prompt(tuple(part if isinstance(part, str) else picture_of(part) for part in parts))
    greedy = {"sampling": Sampling(temperature=0, repeat_penalty=1.01), "logit_bias": {OPENER: -100, CLOSER: -100}}
    ending = Ending(frozenset([OPENER, CLOSER]))
    return Job(prompts=(prompt,), max_tokens=max_tokens, top_logprobs=VOCABULARY, ending=ending, **greedy, **fields)


def helper_logprobs(model, *parts):
    """From mtmd's own tokenizer and its own decodes."""
    with closing(load(LoadOptions(files=ModelFiles.of(model), context=2048), threads=1)) as loaded:
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, 1
        context = mtmd.mtmd_init_from_file(os.fsencode(model.with_name("mmproj-F32.gguf")), loaded.model, params)
        text = "".join(part if isinstance(part, str) else "<__media__>" for part in parts).encode()
        images = [part for part in parts if not isinstance(part, str)]
        pixels = [(ctypes.c_uint8 * len(raw)).from_buffer_copy(raw) for raw in (image.tobytes() for image in images)]
        bitmaps = [mtmd.mtmd_bitmap_init(*image.size, raw) for image, raw in zip(images, pixels, strict=True)]
        chunks, given = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(text, len(text), False, True)
        listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(given), listed, len(bitmaps)) == 0
        end = ctypes.byref(llama_cpp.llama_pos())
        assert mtmd.mtmd_helper_eval_chunks(context, loaded.context, chunks, 0, 0, 512, True, end) == 0
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(loaded.context, -1), (VOCABULARY,)).copy()
        count = mtmd.mtmd_helper_get_n_tokens(chunks)
        mtmd.mtmd_free(context)
    return logits - np.log(np.exp(logits).sum()), count


def assert_as_helpers(reply, model, *parts):
    expected, count = helper_logprobs(model, *parts)
    assert divergence(expected, logprobs_by_id(reply.logprobs[0])) < MOST_DIVERGENCE
    assert reply.finish.usage.prompt_tokens == count


def cached(reply):
    return reply.finish.usage.cached_tokens


def unread(reply):
    return reply.finish.usage.prompt_tokens - cached(reply)


@pytest.mark.parametrize("parts", [QUESTION, (WIDE, "Hm" + ASK), (SYSTEM, CAT, DOG, "and", WIDE, CAT, ASK)])
def test_alone(model, parts):
    with running(model) as engine:
        assert_as_helpers(engine.reply(job(*parts)), model, *parts)


def test_the_comparison_notices_another_picture(model):
    with running(model) as engine, pytest.raises(AssertionError):
        assert_as_helpers(engine.reply(job(SYSTEM, DOG, QUESTION[2])), model, *QUESTION)


def test_the_comparison_notices_a_wrong_jump_after_a_picture(tmp_path, monkeypatch):
    model = write_seeing_model(tmp_path, "qwen35")
    monkeypatch.setattr("llamaserve.scheduler.tokens.Tokens.position", lambda _, length: length)
    with running(model) as engine, pytest.raises(AssertionError):
        assert_as_helpers(engine.reply(job(*QUESTION)), model, *QUESTION)


def test_in_slices_between_the_steps_of_other_requests(model, monkeypatch):
    monkeypatch.setattr(StepCosts, "curve", lambda self, depth: lambda size: float(size))
    asked = [QUESTION, (SYSTEM, WIDE, ASK), ("Only text. " * 20,)]
    steps, decode = [], LlamaBackend.decode
    with running(model) as engine:
        monkeypatch.setattr(LlamaBackend, "decode", lambda self, spans: steps.append(spans[0]) or decode(self, spans))
        engine.add(job("Go on", max_tokens=1500, loop_guard=False, id=-1))
        while not engine.step():
            pass
        jobs = [job(*parts) for parts in asked]
        replies = engine.together(jobs)
    for parts, reply in zip(asked, replies, strict=True):
        assert_as_helpers(reply, model, *parts)
    pictures = [span for span in steps if span.picture]
    assert all(len(span.tokens) == span.picture.media.length for span in pictures if not span.picture.media.is_causal)
    assert all(len(span.tokens) <= 16 for span in pictures)


def test_a_second_question_neither_encodes_nor_reads_the_picture(model, encodes):
    second = SYSTEM, CAT, "And its colour?" + ASK
    with running(model) as engine:
        engine.reply(job(*QUESTION, max_tokens=60))
        tiles = len(encodes)
        reply = engine.reply(job(*second))
    assert len(encodes) == tiles and unread(reply) < 70
    assert_as_helpers(reply, model, *second)


def test_another_picture_never_hits(model):
    other = SYSTEM, DOG, QUESTION[2]
    with running(model) as engine:
        engine.reply(job(*QUESTION))
        reply = engine.reply(job(*other))
    assert unread(reply) > 16 + len("What?")
    assert_as_helpers(reply, model, *other)


def test_the_same_picture_under_another_prompt_skips_the_encoder(model, encodes):
    moved = "Be brief. ", CAT, ASK
    with running(model) as engine:
        engine.reply(job(*QUESTION))
        tiles = len(encodes)
        reply = engine.reply(job(*moved))
    assert len(encodes) == tiles > 0
    assert_as_helpers(reply, model, *moved)


def test_requests_that_share_a_picture_encode_it_once(model, encodes):
    asked = [(SYSTEM, WIDE, f"Question {number}" + ASK) for number in range(3)]
    with running(model) as engine:
        replies = engine.together([job(*parts) for parts in asked])
    assert len(encodes) == len(set(encodes)) and sorted(map(unread, replies))[1] < 70
    for parts, reply in zip(asked, replies, strict=True):
        assert_as_helpers(reply, model, *parts)


def test_back_from_ram(model):
    with running(model, parallel=1) as engine:
        engine.reply(job(*QUESTION))
        engine.reply(job("Something else. " * 9))
        reply = engine.reply(job(*QUESTION))
    assert unread(reply) < 20
    assert_as_helpers(reply, model, *QUESTION)


def test_back_from_disk_only_for_the_same_picture_and_projector(tmp_path, encodes):
    def ask(*parts):
        encodes.clear()
        with running(model, disk_cache=tmp_path / "cache", disk_cache_bytes=2**30) as engine:
            reply = engine.reply(job(*parts))
        assert_as_helpers(reply, model, *parts)
        return bool(encodes)

    for architecture, kind in KINDS.items():
        model = write_seeing_model(tmp_path / architecture, architecture)
        assert [ask(*QUESTION), ask(*QUESTION), ask(SYSTEM, DOG, QUESTION[2])] == [True, False, True]
        write_projector(model.with_name("mmproj-F32.gguf"), kind, seed=2)
        assert ask(*QUESTION)


def test_a_request_that_left_in_the_middle_of_a_picture_leaves_no_half_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(StepCosts, "curve", lambda self, depth: lambda size: float(size))
    model, parts = write_seeing_model(tmp_path, "qwen35"), (SYSTEM, WIDE, ASK)
    slices, decode = [], LlamaBackend.decode

    def watched(self, spans):
        slices.extend(span.picture for span in spans if span.picture)
        return decode(self, spans)

    monkeypatch.setattr(LlamaBackend, "decode", watched)
    with running(model, context=4096) as engine:
        engine.add(job("Go on", max_tokens=3500, loop_guard=False, id=-1))
        engine.step()
        engine.add(left := job(*parts))
        while len(slices) < 2:
            engine.step()
        assert 0 < slices[-1].first < slices[-1].media.length / 2
        engine.scheduler.cancel(left.id)
        assert_as_helpers(engine.reply(job(*parts)), model, *parts)


@pytest.mark.parametrize("ram", [0, 2**30])
def test_replies_that_pause_for_each_other_and_are_drafted(model, ram):
    jobs = [job(f"{number}", noise(number), ASK, max_tokens=250, loop_guard=False) for number in range(3)]
    with running(model, context=512, ram_cache_bytes=ram) as engine:
        replies = engine.together(jobs)
    with running(model, speculation=False) as engine:
        for sent, reply in zip(jobs, replies, strict=True):
            for got, wanted in zip(reply.logprobs, engine.reply(sent).logprobs, strict=True):
                assert got.logprob == pytest.approx(wanted.logprob, abs=TOLERANCE)
                if got.id != wanted.id:
                    break  # a near-tie


def test_others_go_on_while_a_picture_is_encoded_and_cancelling_stops_it(tmp_path, monkeypatch):
    begun, go_on, results, encode = threading.Event(), threading.Event(), [], Projector.encode

    def slow(*given):
        begun.set()
        assert go_on.wait(60)
        results.append(encode(*given))
        return results[-1]

    monkeypatch.setattr(Projector, "encode", slow)
    with running(write_seeing_model(tmp_path, "llama"), parallel=1) as engine:
        engine.add(waiting := job(*QUESTION))
        assert len(engine.reply(job("Text", max_tokens=9)).logprobs) == 9
        assert begun.wait(60) and not engine.scheduler.has_work
        engine.scheduler.cancel(waiting.id)
        go_on.set()
    assert results == [None]


def test_an_encoder_that_fails_ends_only_its_request(tmp_path, monkeypatch):
    def fail(*_):
        raise DoesNotFit("No room.")

    monkeypatch.setattr(Projector, "encode", fail)
    with running(write_seeing_model(tmp_path, "llama")) as engine:
        seeing, reading = engine.together([job(*QUESTION), job("Text")])
    assert (seeing.error.message, reading.finish.cause) == ("No room.", "max_tokens")


def test_a_prompt_is_counted_and_refused_before_any_encoding(model, encodes):
    with running(model, context=256) as engine:
        assert engine.preparer.count_tokens(job(*QUESTION).prompts[0], None) == helper_logprobs(model, *QUESTION)[1]
        with pytest.raises(ContextOverflow):
            engine.add(job(*[CAT] * 20))
    assert not encodes


@pytest.mark.parametrize(("limit", "most"), [(None, 1024), (50, 50), (4, 4), (2000, 2000)])
def test_image_tokens_bounds_a_picture(tmp_path, limit, most):
    with running(write_seeing_model(tmp_path, "qwen35"), context=4096, image_tokens=limit) as engine:
        frame = len("<|vision_start|><|vision_end|>")
        assert most * 0.7 < engine.preparer.count_tokens(job(noise(1, (900, 900))).prompts[0], None) - frame <= most


def test_image_tokens_that_a_model_cannot_follow_gets_a_warning(tmp_path):
    with running(write_seeing_model(tmp_path, "gemma3"), image_tokens=4) as engine:
        (notice,) = engine.reply(job(*QUESTION)).finish.notices
    assert notice.code == "image_tokens_ignored" and "took 16 tokens" in notice.message


def test_text_never_opens_the_projector_and_a_bad_one_fails_only_pictures(tmp_path):
    model = write_seeing_model(tmp_path, "llama")
    projector = model.with_name("mmproj-F32.gguf")
    projector.write_bytes(projector.read_bytes()[:2000])
    with running(model) as engine:
        with pytest.raises(BadModelFile, match="can't use the projector"):
            engine.add(job(*QUESTION))
        assert engine.reply(job("Text")).finish.cause == "max_tokens"


def test_a_projector_whose_markers_the_model_lacks_is_refused(tmp_path):
    write_projector(tmp_path / "mmproj-F32.gguf", "idefics3")
    model = write_random_model(tmp_path / "model.gguf", "llama")
    with running(model) as engine, pytest.raises(BadModelFile, match="lacks the markers"):
        engine.add(job(*QUESTION))
