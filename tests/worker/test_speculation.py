import shutil
from collections import Counter

import gguf
import numpy as np
import pytest

from llamaserve.core.jobs import Job, Prompt
from llamaserve.core.sampling import Sampling
from llamaserve.scheduler.step_costs import StepCosts
from scripts.published_models import real_model
from tests.support.conversations import assert_same, cold, ids, job, turn
from tests.support.heads import write_gemma4, write_gemma4_head, write_ring, write_ring_head
from tests.support.projectors import noise, picture_of, write_seeing_model
from tests.support.random_models import write_random_model
from tests.support.running import job_of, running

pytestmark = pytest.mark.slow

SAMPLES = 1500
CHI_SQUARED_LIMIT = 24.3  # 7 degrees of freedom, p = 0.001


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """Every step costs the same, so that drafting does not depend on this machine's timing."""
    monkeypatch.setattr(StepCosts, "curve", lambda self, depth: lambda size: 1.0)


def write_pair(folder, kind):
    """A model and its drafter, which is right some of the time."""
    model, other = folder / "model.gguf", folder / "other.gguf"
    match kind:
        case "head inside":
            return write_ring(model, noise=None), model
        case "head beside":
            return write_ring(model, noise=None, mtp=False), write_ring_head(other)
        case "gemma4 head":
            return write_gemma4(model), write_gemma4_head(other)
    reader = gguf.GGUFReader(write_random_model(other, kind), "r+")
    output = next(tensor.data for tensor in reader.tensors if tensor.name == "output.weight")
    output += np.random.default_rng(0).normal(size=output.shape).astype(np.float32) * output.std() / 4
    reader.data.flush()
    return write_random_model(model, kind), other


def drafts(replies):
    usages = [reply.finish.usage for reply in replies]
    return sum(each.accepted_draft_tokens for each in usages), sum(each.rejected_draft_tokens for each in usages)


def drafts_in_greedy_replies(tmp_path, kind):
    """The tokens that were accepted and rejected, in replies that it asserts to be the plain ones."""
    model, draft = write_pair(tmp_path, kind)
    jobs = [job(turn(1), turn(id, 10 + 90 * id), id=id, max_tokens=120) for id in range(2, 7)]
    with running(model, context=4096, draft=draft) as engine:
        replies = engine.together(jobs)
    for sent, reply in zip(jobs, replies, strict=True):
        assert_same(reply, cold(model, sent))
    return drafts(replies)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35", "head inside", "head beside"])
def test_greedy_replies_with_a_drafter_are_the_plain_ones(tmp_path, kind):
    assert min(drafts_in_greedy_replies(tmp_path, kind)) > 20


def test_a_gemma4_head_with_random_weights_changes_no_reply(tmp_path):
    _, rejected = drafts_in_greedy_replies(tmp_path, "gemma4 head")
    assert rejected > 20


@pytest.mark.parametrize("on_device", [False, True])
def test_a_hybrid_takes_wrong_drafts_back(tmp_path, on_device):
    model = write_random_model(tmp_path / "model.gguf", "qwen35")
    expected = [cold(model, job(turn(id), max_tokens=200)) for id in range(3)]
    spoiled = [[65 if index % 23 == 22 else token for index, token in enumerate(ids(each))] for each in expected]
    with running(model, undo_on_device=on_device) as engine:
        replies = engine.together([job(turn(id), id=id, max_tokens=200, prediction=spoiled[id]) for id in range(3)])
    assert min(drafts(replies)) > 100
    for reply, wanted in zip(replies, expected, strict=True):
        assert_same(reply, wanted)


@pytest.mark.parametrize("place", ["inside", "beside"])
def test_a_head_that_is_handed_the_right_states_has_its_drafts_kept(tmp_path, place):
    model = write_ring(tmp_path / "model.gguf", mtp=place == "inside")
    draft = model if place == "inside" else write_ring_head(tmp_path / "head.gguf")
    jobs = [job_of([id] * 700 * id, id=id, max_tokens=200, sampling=Sampling(temperature=0)) for id in (1, 2, 4)]
    with running(model, context=8192, draft=draft) as engine:
        kept, lost = drafts(engine.together(jobs))
    assert kept > 450 and lost < kept / 10


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_model_that_drafts_for_its_twin_is_right_at_any_temperature(tmp_path, kind):
    model, twin = (write_random_model(tmp_path / name, kind) for name in ("model.gguf", "twin.gguf"))
    sampling = Sampling(temperature=1.5, repeat_penalty=1.1)
    with running(model, draft=twin) as engine:
        first, again, other = (engine.reply(job_of([1], max_tokens=150, sampling=sampling, seed=s)) for s in (1, 1, 2))
    kept, lost = drafts([first])
    assert kept > 100 and lost < kept / 5
    assert first.text == again.text != other.text


def test_a_drafter_goes_on_past_its_window_and_past_pictures(tmp_path):
    model = write_seeing_model(tmp_path, "llama")
    twin = shutil.copy(model, tmp_path / "twin.bin")
    prompt = Prompt(("a" * 2000, picture_of(noise(1)), "b"))
    with running(model, context=4096, draft=twin) as engine:
        reply = engine.reply(Job(prompts=(prompt,), max_tokens=150, loop_guard=False))
    assert reply.finish.cause == "max_tokens" and drafts([reply])[0] > 10


@pytest.mark.parametrize("kind", ["lookup", "hybrid lookup", "llama", "qwen35", "head inside"])
def test_speculation_leaves_the_sampled_distribution_unchanged(tmp_path, kind):
    model, draft = write_pair(tmp_path, {"lookup": "llama", "hybrid lookup": "qwen35"}.get(kind, kind))
    draft = None if "lookup" in kind else draft
    heat = 12 if kind == "head inside" else 1  # a ring's logits are far apart
    coin = {"sampling": Sampling(temperature=heat, top_p=1, min_p=0), "logit_bias": {97: 900, 98: 900}}

    def sample(speculation, seeds):
        with running(model, speculation=speculation, draft=draft if speculation else None) as engine:
            prompt, prediction = engine.tokens("Toss a coin: "), engine.tokens("abab")
            jobs = [
                job_of(id=seed, seed=seed, prompt=prompt, max_tokens=4, prediction=prediction, **coin) for seed in seeds
            ]
            replies = engine.together(jobs)
        return Counter(reply.text[1:] for reply in replies), [reply.finish.usage for reply in replies]

    plain, _ = sample(False, range(SAMPLES))
    drafted, usages = sample(True, range(SAMPLES, 2 * SAMPLES))

    assert sum(usage.accepted_draft_tokens for usage in usages) > SAMPLES / 10
    assert sum(usage.rejected_draft_tokens for usage in usages) > SAMPLES / 10
    assert len(plain) == 8
    assert sum((plain[text] - drafted[text]) ** 2 / (plain[text] + drafted[text]) for text in plain) < CHI_SQUARED_LIMIT


@pytest.mark.real_model
def test_a_real_model_s_greedy_reply_is_the_same_with_speculation():
    code = "def area(width, height):\n    if width < 0:\n        raise ValueError(width)\n    return width * height"
    text = f"<|im_start|>user\n{code}\nRename the function to size and give it back.<|im_end|>\n<|im_start|>assistant\n"
    replies = []
    for speculation in (False, True):
        with running(real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), speculation=speculation) as engine:
            sent = job_of(
                id=0, prompt=engine.tokens(text), max_tokens=48, sampling=Sampling(temperature=0), top_logprobs=2
            )
            replies.append(engine.reply(sent))

    assert replies[1].finish.usage.accepted_draft_tokens > 5
    for plain, drafted in zip(replies[0].logprobs, replies[1].logprobs, strict=True):
        if plain.id != drafted.id:
            assert drafted.id == plain.top[1].id and plain.logprob - plain.top[1].logprob < 0.2
            break
