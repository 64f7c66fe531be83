"""What a draft model and an MTP head share: guesses come a step at a time, for all sequences at once."""

import time
from abc import ABC, abstractmethod

import numpy as np

from llamaserve.scheduler.sequence import Sequence

WINDOW = 2048  # the most tokens of a conversation that a drafter looks back on
SHORT_BACKLOG = 8  # tokens, which the first step of a draft reads along
_TIMED_READ = 32

Guesses = dict[Sequence, list[int]]


class Source(ABC):
    step_seconds: float
    read_seconds: float

    def guess(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        guesses: Guesses = {sequence: [] for sequence in sequences if self._catch_up(sequence)}
        start, guessers = time.perf_counter(), [sequence.guesser() for sequence in guesses]
        for _ in range(count):
            if not guesses or not self._step(guesses):
                break
            for row, (guess, guesser) in enumerate(zip(guesses.values(), guessers, strict=True)):
                guess.append(guesser(self._logits(row)))
        return [guesses.get(sequence, []) for sequence in sequences], (time.perf_counter() - start) / count

    def _measure(self) -> None:
        def seconds(size: int) -> float:
            start = time.perf_counter()
            self._read_blanks(size)
            return time.perf_counter() - start

        self.step_seconds = min(seconds(1) for _ in range(4))
        self.read_seconds = seconds(_TIMED_READ) / _TIMED_READ

    @abstractmethod
    def _read_blanks(self, size: int) -> None:
        """Reads so many tokens into an empty slot, and empties it again."""

    @abstractmethod
    def _catch_up(self, sequence: Sequence) -> bool:
        """Reads one batch of a long backlog, and says whether it is ready to guess."""

    @abstractmethod
    def _step(self, guesses: Guesses) -> bool:
        """Gives each sequence a row of logits for the token after its guesses."""

    @abstractmethod
    def _logits(self, row: int) -> np.ndarray: ...
