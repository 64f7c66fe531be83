"""Guesses from a draft model or an MTP head. They take time of their own, so they are made only where they pay."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low
from typing import Protocol
from weakref import WeakKeyDictionary

from llamaserve.scheduler.sequence import Draft, Sequence
from llamaserve.scheduler.speculation.lookup import LookupDrafter
from llamaserve.scheduler.step_costs import CLEAR_GAIN, StepCosts

LONGEST = 7
_LEAST_WANTED = 4  # tokens, under `speculation: always`
_FIRST_ODDS, _FIRST_WEIGHT = 0.7, 8  # that a guess is kept, before any has been seen
_MEMORY = 96  # guesses
_REST = 1024  # steps, after which a drafter that did not pay gets another try
_DECIDE_EVERY = 8  # steps
_HORIZON = 128  # tokens over which reading a prompt must pay back


class DraftSource(Protocol):
    step_seconds: float  # as measured at the load
    read_seconds: float  # for each token of a prompt

    def set_in_use(self, in_use: bool) -> None:
        """While it is not, it must cost the model's steps nothing."""

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it has to read before it can guess."""

    def guess(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        """Also returns the seconds of each of its steps. A sequence with a long backlog gets no guess yet."""


@dataclass
class _RecentGuesses:
    """How the source has done of late."""

    since: int  # the step at which it last drafted
    odds: float = _FIRST_ODDS
    guesses: int = _FIRST_WEIGHT
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=9))


class ModelDrafter:
    """Text that is being copied is still looked up, which costs nothing."""

    def __init__(self, source: DraftSource, costs: StepCosts, *, rolls_back: bool, always: bool = False) -> None:
        self._source, self._costs, self._rolls_back, self._always = source, costs, rolls_back, always
        self._lookups = LookupDrafter()
        self._record = _RecentGuesses(costs.steps)
        self._standing: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()  # place and guess
        self._decided: dict[int, tuple[int, float]] = {}  # by the number of sequences
        self._decided_at = costs.steps
        self._plan(1, 0)

    def has_guess(self, sequence: Sequence) -> bool:
        return self._plan(1, sequence.depth)[0] > 0 or self._lookups.has_guess(sequence)

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        drafts = dict(zip(sequences, self._lookups.propose(sequences, limit), strict=True))
        for sequence in sequences:
            self._score(sequence)
        length, saving = self._plan(len(sequences), sequences[0].depth) if sequences else (0, 0)
        chances = self._chances(min(length, limit))
        wanting = [each for each in sequences if sum(drafts[each].chances) < sum(chances) and self._pays(each, saving)]
        if wanting:
            guesses, seconds = self._source.guess(wanting, len(chances))
            self._record.since = self._costs.steps
            self._record.step_seconds += [seconds] * any(guesses)
            for sequence, guess in zip(wanting, guesses, strict=True):
                if guess:
                    self._standing[sequence] = len(sequence.tokens), guess
                    drafts[sequence] = Draft(guess, chances[: len(guess)], self._always)
        return list(drafts.values())

    def _score(self, sequence: Sequence) -> None:
        record, (place, guess) = self._record, self._standing.pop(sequence, (0, []))
        for guessed, token in zip(guess, sequence.tokens.ids[place : place + len(guess)], strict=False):
            record.guesses = min(record.guesses + 1, _MEMORY)
            record.odds += ((guessed == token) - record.odds) / record.guesses
            if guessed != token:
                break

    def _pays(self, sequence: Sequence, saving: float) -> bool:
        reading = self._source.backlog(sequence) * self._source.read_seconds
        return sequence.room > 1 and (self._always or reading <= saving * min(sequence.room, _HORIZON))

    def _plan(self, streams: int, depth: int) -> tuple[int, float]:
        """The best length of a draft, which may be 0, and the seconds that it saves each token."""
        if (step := self._costs.steps) >= self._decided_at + _DECIDE_EVERY:
            self._decided, self._decided_at = {}, step
            if step > self._record.since + _REST:
                self._record = _RecentGuesses(step)
        if streams not in self._decided:
            seconds = self._costs.curve(depth)
            lengths = range(_LEAST_WANTED if self._always else 1, LONGEST + 1)
            cost, length = min((self._token_cost(length, streams, seconds), length) for length in lengths)
            pays = self._always or cost * CLEAR_GAIN < seconds(streams)
            self._decided[streams] = length * pays, (seconds(streams) - cost) / streams
            if streams == 1:
                self._source.set_in_use(pays)
        return self._decided[streams]

    def _token_cost(self, length: int, streams: int, seconds: Callable[[int], float]) -> float:
        chances = self._chances(length)
        drafting = length * median_low(self._record.step_seconds or [self._source.step_seconds])
        undo = 0 if self._rolls_back else streams * sum(self._costs.undo_cost(chances, 1, seconds))
        return (seconds(streams * (length + 1)) + drafting + undo) / (1 + sum(chances))

    def _chances(self, length: int) -> list[float]:
        return [self._record.odds**count for count in range(1, length + 1)]
