"""What a draft model and an MTP head share: drafts grow by a token a step, for all sequences at once."""

import time
from abc import ABC, abstractmethod

import numpy as np

from llamaserve.scheduler.sequence import Sequence

WINDOW = 2048  # the most tokens of a conversation that a source looks back on
SHORT_BACKLOG = 8  # tokens, which are prefilled within the first step of a draft
_TIMED_PREFILL = 32  # tokens

Drafts = dict[Sequence, list[int]]


class Source(ABC):
    """The base of both kinds of `DraftSource`, which documents the public members."""

    step_seconds: float
    prefill_seconds: float

    def draft(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        drafts: Drafts = {sequence: [] for sequence in sequences if self._catch_up(sequence)}
        start = time.perf_counter()
        samplers = [sequence.sampler.draft_sampler() for sequence in drafts]
        for _ in range(count):
            if not drafts or not self._step(drafts):
                break
            for row, (draft, sample) in enumerate(zip(drafts.values(), samplers, strict=True)):
                draft.append(sample(self._logits(row)))
        return [drafts.get(sequence, []) for sequence in sequences], (time.perf_counter() - start) / count

    def _measure_speed(self) -> None:
        def seconds(size: int) -> float:
            start = time.perf_counter()
            self._decode_dummies(size)
            return time.perf_counter() - start

        self.step_seconds = min(seconds(1) for _ in range(4))
        self.prefill_seconds = seconds(_TIMED_PREFILL) / _TIMED_PREFILL

    @abstractmethod
    def _decode_dummies(self, size: int) -> None:
        """Decodes so many tokens in an empty slot, and empties it again."""

    @abstractmethod
    def _catch_up(self, sequence: Sequence) -> bool:
        """Prefills one batch of a long backlog, and returns whether the source is ready to draft."""

    @abstractmethod
    def _step(self, drafts: Drafts) -> bool:
        """Computes a row of logits for the token after each draft. Returns False if its KV cache is exhausted."""

    @abstractmethod
    def _logits(self, row: int) -> np.ndarray: ...
