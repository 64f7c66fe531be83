from collections import Counter

import pytest

from llamaserve.core.sampling import Sampling
from llamaserve.engine.costs import StepCosts
from scripts.published_models import real_model
from tests.support.random_models import write_random_model
from tests.support.running import job_of, running

SAMPLES = 1500
CHI_SQUARED_LIMIT = 24.3  # 7 degrees of freedom, p = 0.001


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """Every step costs the same, so that drafting does not depend on this machine's timing."""
    monkeypatch.setattr(StepCosts, "curve", lambda self, depth: lambda size: 1.0)


def test_speculation_leaves_the_sampled_distribution_unchanged(tmp_path):
    model = write_random_model(tmp_path / "model.gguf", "llama")
    coin = {"sampling": Sampling(temperature=1, top_p=1, min_p=0), "logit_bias": {97: 50, 98: 50}}

    def sample(speculation, seeds):
        with running(model, speculation=speculation) as engine:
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
            job = job_of(
                id=0, prompt=engine.tokens(text), max_tokens=48, sampling=Sampling(temperature=0), top_logprobs=2
            )
            replies.append(engine.reply(job))

    assert replies[1].finish.usage.accepted_draft_tokens > 5
    for plain, drafted in zip(replies[0].logprobs, replies[1].logprobs, strict=True):
        if plain.id != drafted.id:
            assert drafted.id == plain.top[1].id and plain.logprob - plain.top[1].logprob < 0.2
            break
