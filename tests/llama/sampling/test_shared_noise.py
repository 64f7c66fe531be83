import numpy as np
import pytest

from llamaserve.llama.sampling import shared_noise
from llamaserve.llama.sampling.shared_noise import SharedNoise


def vocabulary(size, tail_logit):
    logits = np.full(size, tail_logit, np.float32)
    logits[:3] = 0, -1, -2
    return np.arange(size, dtype=np.int32), logits


def test_the_unlikely_tokens_of_a_large_vocabulary_keep_their_share():
    ids, logits = vocabulary(20_000, -10.5)
    logits[10_000:] = -11.5
    noise, probs = SharedNoise(0), np.exp(logits) / np.exp(logits).sum()
    chosen = [noise.choose(position, ids, logits) for position in range(2000)]
    edges = [0, 1, 2, 3, 10_000, 20_000]
    assert np.histogram(chosen, edges)[0] / 2000 == pytest.approx(np.add.reduceat(probs, edges[:-1]), abs=0.025)


@pytest.mark.parametrize("tail_logit", [-30, -np.inf])
def test_a_large_vocabulary_gives_the_token_that_its_likely_part_gives(tail_logit):
    ids, logits = vocabulary(5000, tail_logit)
    noise = SharedNoise(1)
    assert all(noise.choose(at, ids, logits) == noise.choose(at, ids[:3], logits[:3]) for at in range(100))


def test_noise_is_not_made_for_each_unlikely_token(monkeypatch):
    sizes, hash_values = [], shared_noise._hash
    monkeypatch.setattr(shared_noise, "_hash", lambda values: sizes.append(len(values)) or hash_values(values))
    SharedNoise(0).choose(0, *vocabulary(248_320, -20))
    assert max(sizes) == 4
