"""Decides when to draft with a draft model or an MTP head, and how far. That takes time, so it must pay.

The constants were chosen by hand, and checked on two CPU cores and on the simulated GPU of this module's tests.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import median_low
from typing import Protocol
from weakref import WeakKeyDictionary

from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.sequence import Draft, Sequence
from llamaserve.scheduler.speculation.lookup import AcceptanceRate, LookupDrafter
from llamaserve.scheduler.step_costs import CLEAR_GAIN, CostCurve, StepCosts

MAX_MODEL_DRAFT = 7  # tokens
_MIN_REQUIRED_DRAFT = 4  # tokens, under `speculation: always`
_PRIOR, _WINDOW = 0.7, 96  # of the acceptance rate
_RETRY_STEPS = 1024  # after which a drafter that did not pay starts afresh
_REPLAN_STEPS = 8
_PAYBACK_TOKENS = 128  # within which the drafter's own prefill must pay for itself


class DraftSource(Protocol):
    """A draft model or an MTP head. `llama/drafting/` has both."""

    step_seconds: float  # as measured at the load
    prefill_seconds: float  # for each token

    def set_in_use(self, in_use: bool) -> None:
        """Switches it on or off. While it is off, it must cost the model's steps nothing."""

    def observe_step(self, spans: list[Span]) -> None: ...

    def backlog(self, sequence: Sequence) -> int:
        """Returns how many tokens it has to prefill before it can draft for this sequence."""

    def draft(self, sequences: list[Sequence], count: int) -> tuple[list[list[int]], float]:
        """Returns `count` tokens for each sequence, or none for one with a long backlog, and the seconds of a step."""


@dataclass
class _SourceStats:
    last_used: int  # the step at which the source last drafted
    rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(_PRIOR, _WINDOW))
    step_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=9))


class ModelDrafter:
    """The `Drafter` around a `DraftSource`. It prefers n-gram lookup where that promises as much, as that is free."""

    def __init__(self, source: DraftSource, costs: StepCosts, *, rolls_back: bool, always: bool = False) -> None:
        self._source, self._costs, self._rolls_back, self._always = source, costs, rolls_back, always
        self._lookups = LookupDrafter()
        self._stats = _SourceStats(costs.steps)
        self._unscored: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()  # start and draft
        self._plans: dict[int, tuple[int, float]] = {}  # by the number of sequences
        self._planned_at = costs.steps
        self._plan(1, 0)  # switches the source on before the first prefill, if it pays

    def has_draft(self, sequence: Sequence) -> bool:
        length, _ = self._plan(1, sequence.n_past)
        return length > 0 or self._lookups.has_draft(sequence)

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        if not sequences:
            return []
        drafts = dict(zip(sequences, self._lookups.propose(sequences, limit), strict=True))
        for sequence in sequences:
            self._score_last_draft(sequence)
        length, saving = self._plan(len(sequences), sequences[0].n_past)
        probs = self._probs(min(length, limit))
        chosen = [each for each in sequences if sum(drafts[each].probs) < sum(probs) and self._pays_for(each, saving)]
        if chosen:
            drafted, seconds = self._source.draft(chosen, len(probs))
            self._stats.last_used = self._costs.steps
            if any(drafted):
                self._stats.step_seconds.append(seconds)
            for sequence, tokens in zip(chosen, drafted, strict=True):
                if tokens:
                    self._unscored[sequence] = len(sequence.tokens), tokens
                    drafts[sequence] = Draft(tokens, probs[: len(tokens)], self._always)
        return list(drafts.values())

    def observe_step(self, spans: list[Span]) -> None:
        self._source.observe_step(spans)

    def _score_last_draft(self, sequence: Sequence) -> None:
        """Updates the acceptance rate by comparing the sequence's last draft with what it went on to sample."""
        start, draft = self._unscored.pop(sequence, (0, []))
        for drafted, sampled in zip(draft, sequence.tokens.ids[start : start + len(draft)], strict=False):
            self._stats.rate.record(drafted == sampled)
            if drafted != sampled:
                break

    def _pays_for(self, sequence: Sequence, saving: float) -> bool:
        """Returns whether `saving` seconds on each coming token make up for the source's prefill of this sequence."""
        prefill = self._source.backlog(sequence) * self._source.prefill_seconds
        remaining = sequence.remaining_tokens
        return remaining > 1 and (self._always or prefill <= saving * min(remaining, _PAYBACK_TOKENS))

    def _plan(self, n_sequences: int, n_past: int) -> tuple[int, float]:
        """Returns the best length of a draft, which may be 0, and the seconds that it saves on each token."""
        step = self._costs.steps
        if step >= self._planned_at + _REPLAN_STEPS:
            self._plans, self._planned_at = {}, step
            if step > self._stats.last_used + _RETRY_STEPS:
                self._stats = _SourceStats(step)
        if n_sequences not in self._plans:
            seconds = self._costs.curve(n_past)
            lengths = range(_MIN_REQUIRED_DRAFT if self._always else 1, MAX_MODEL_DRAFT + 1)
            cost, length = min((self._cost(length, n_sequences, seconds), length) for length in lengths)
            pays = self._always or cost * CLEAR_GAIN < seconds(n_sequences)
            self._plans[n_sequences] = length if pays else 0, (seconds(n_sequences) - cost) / n_sequences
            if n_sequences == 1:
                self._source.set_in_use(pays)
        return self._plans[n_sequences]

    def _cost(self, length: int, n_sequences: int, seconds: CostCurve) -> float:
        """Returns the expected seconds in which each sequence gains one token, with drafts of `length`.

        cost = (the model's step + the source's steps + undo) / (1 + rate + rate**2 + ... + rate**length)
        """
        probs = self._probs(length)
        drafting = length * median_low(self._stats.step_seconds or [self._source.step_seconds])
        undo = 0 if self._rolls_back else n_sequences * sum(self._costs.undo_cost(probs, 1, seconds))
        return (seconds(n_sequences * (length + 1)) + drafting + undo) / (1 + sum(probs))

    def _probs(self, length: int) -> list[float]:
        return [self._stats.rate.value**count for count in range(1, length + 1)]
