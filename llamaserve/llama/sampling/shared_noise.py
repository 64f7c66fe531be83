"""Sampling by Gumbel noise that depends only on the seed, the position in the reply and the token.

A drafter that adds the same noise to its own logits tends to pick the token that the model will pick, at any
temperature. The model's choice is an exact sample, and does not depend on what was drafted.
"""

import secrets

import numpy as np

# These were chosen by hand.
_MANY_CANDIDATES = 1024
_TAIL_GAP = 10  # a logit this far below the best is in the tail
_TAIL_ID = 2**32 - 1  # that of no token


class SharedNoise:
    def __init__(self, seed: int | None) -> None:
        self._seed = _hash(np.array([secrets.randbits(64) if seed is None else seed % 2**64], np.uint64))

    def choose(self, position: int, ids: np.ndarray, logits: np.ndarray) -> int:
        """Returns a sample of the logits' softmax.

        Noise for a whole vocabulary takes over 10 ms. So the unlikely tokens first compete as one, with the sum of
        their probabilities, and get noise of their own only when that wins. The sample is still exact.
        """
        if len(ids) > _MANY_CANDIDATES:
            logits = logits - logits.max()
            in_head = logits > -_TAIL_GAP
            tail = np.exp(logits).sum(where=~in_head, dtype=np.float64)
            if tail:
                head_ids, head_logits = ids[in_head].astype(np.int64), logits[in_head]
                token = self._noisy_best(position, np.append(head_ids, _TAIL_ID), np.append(head_logits, np.log(tail)))
                if token != _TAIL_ID:
                    return token
                ids, logits = ids[~in_head], logits[~in_head]
        return self._noisy_best(position, ids, logits)

    def _noisy_best(self, position: int, ids: np.ndarray, logits: np.ndarray) -> int:
        """Returns the id whose logit is highest with its noise added."""
        bits = _hash(self._seed + np.uint64(position << 32) + ids.astype(np.uint64))
        uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
        return int(ids[np.argmax(logits - np.log(-np.log(uniform)))])


def _hash(values: np.ndarray) -> np.ndarray:
    """Hashes each value with SplitMix64. No generator of numpy's gives the numbers at scattered positions."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(values)
