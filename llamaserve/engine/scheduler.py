"""Continuous batching: sequences join, pause and leave between steps."""

from collections.abc import Container

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Output
from llamaserve.engine.backend import Backend, Span
from llamaserve.engine.batching import Seat, Work, pick
from llamaserve.engine.costs import StepCosts
from llamaserve.engine.prefix_cache import WORTH_KEEPING, PrefixCache
from llamaserve.engine.sequence import Sequence
from llamaserve.engine.tokens import common_prefix


class Scheduler:
    """Reserves nothing: any sequence may use the whole pool, and the youngest pauses when it runs out."""

    def __init__(self, backend: Backend, cache: PrefixCache, costs: StepCosts) -> None:
        self._backend = backend
        self._cache = cache
        self._costs = costs
        self._waiting: list[Sequence] = []
        self._seats: list[Seat] = []  # oldest first
        self._is_crowded = False  # the pool ran out, so nobody joins until somebody leaves
        self._steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._seats or self._waiting)

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def cancel(self, jobs: Container[int]) -> None:
        self._waiting = [sequence for sequence in self._waiting if sequence.job.id not in jobs]
        for seat in [seat for seat in self._seats if seat.sequence.job.id in jobs]:
            self._leave(seat)

    def step(self) -> list[Output]:
        self._admit()
        batch = pick(self._seats, self._backend, self._costs)
        spans = [work.span() for work in batch]
        if not self._run(spans):
            self._make_room()
            return []
        return self._record(batch, spans)

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            if self._is_crowded or not self._cache.has_free_slot:
                return
            known = sequence.tokens[:-1]  # the last token is always read again, for its logits
            if self._should_follow(known):
                continue
            slot = self._cache.acquire(known)
            if slot is None:
                self._is_crowded = True
                return
            prompt = sequence.tokens[: len(sequence.job.prompt)]
            slot.prompt_length = len(prompt)
            slot.want_turn_checkpoints(prompt, sequence.job.ending.tokens)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(len(slot.tokens), len(prompt))
            self._waiting.remove(sequence)
            self._seats.append(Seat(sequence, slot, self._steps))

    def _should_follow(self, tokens: list[int]) -> bool:
        """Whether a running sequence is about to compute a prefix that this one needs too."""
        for seat in self._seats:
            common = common_prefix(seat.sequence.tokens, tokens) if seat.is_reading else 0
            if common > seat.depth and common >= self._cache.reusable(tokens) + WORTH_KEEPING:
                seat.slot.want_checkpoint(common)
                return True
        return False

    def _run(self, spans: list[Span]) -> bool:
        seconds = self._backend.decode(spans)
        if seconds is not None:
            size = sum(len(span.tokens) for span in spans)
            self._costs.record(size, sum(span.start * len(span.tokens) for span in spans) // size, seconds)
        return seconds is not None

    def _make_room(self) -> None:
        if self._cache.evict_one():
            return
        if len(self._seats) == 1:
            raise RuntimeError("the engine has no room for a lone sequence that fits its context")
        youngest = self._seats[-1]
        self._leave(youngest)
        self._waiting.insert(0, youngest.sequence)
        self._is_crowded = True

    def _record(self, batch: list[Work], spans: list[Span]) -> list[Output]:
        self._steps += 1
        outputs, row = [], 0
        for work, span in zip(batch, spans, strict=True):
            work.seat.slot.extend(span.tokens)
            work.seat.last_step = self._steps
            if span.rows and (output := self._advance(work, row)):
                outputs.append(output)
            row += span.rows
        return outputs

    def _advance(self, work: Work, row: int) -> Output | None:
        seat, sequence = work.seat, work.seat.sequence
        try:
            confirmed = sequence.advance(row, work.draft)
            output = sequence.output()
        except InvalidRequest as error:
            confirmed, output = 0, Output(sequence.job.id, "", error=error)
        seat.slot.rewind(seat.depth - len(work.draft) + confirmed)
        if output and (output.finish or output.error):
            self._leave(seat)
        return output

    def _leave(self, seat: Seat) -> None:
        self._seats.remove(seat)
        self._cache.release(seat.slot)
        self._is_crowded = False
