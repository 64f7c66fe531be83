"""Continuous batching: sequences join, pause and leave between steps."""

from collections.abc import Iterator
from dataclasses import replace

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Output
from llamaserve.scheduler.adapter_turns import AdapterTurns
from llamaserve.scheduler.backend import Backend, Pictures, Span
from llamaserve.scheduler.batching import Chunk, pick
from llamaserve.scheduler.caching.checkpoints import places
from llamaserve.scheduler.caching.prefix_cache import WORTH_KEEPING, PrefixCache
from llamaserve.scheduler.caching.read_ahead import NextPrompt, ReadAhead
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.speculation.lookup import Drafter
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.scheduler.tokens import Tokens


class Scheduler:
    """Reserves nothing: any sequence may use the whole pool, and the youngest pauses when it runs out."""

    def __init__(self, backend: Backend, cache: PrefixCache, costs: StepCosts, drafter: Drafter | None) -> None:
        self._backend = backend
        self._cache = cache
        self._costs = costs
        self._drafter = drafter
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []  # oldest first
        self._is_crowded = False  # the pool ran out, so nobody joins until somebody leaves
        self._steps = 0
        self._turns = AdapterTurns()
        self._ahead = ReadAhead(backend, cache, costs)

    @property
    def has_work(self) -> bool:
        if self._running or not self._waiting:
            return bool(self._running or self._ahead.waiting)
        return not all(sequence.awaits_pictures for sequence in self._waiting)

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def read_ahead(self, prompt: NextPrompt) -> None:
        self._ahead.waiting.append(prompt)

    def cancel(self, job: int) -> None:
        for sequence in [sequence for sequence in self._waiting if sequence.job.id == job]:
            self._waiting.remove(sequence)
            if sequence.pictures:
                sequence.pictures.cancel()
        for sequence in [sequence for sequence in self._running if sequence.job.id == job]:
            self._leave(sequence)

    def step(self) -> list[Output]:
        if self._ahead.waiting and not (self._running or self._waiting):
            self._ahead.step()
        if (outputs := list(self._admit())) or not self._running:
            return outputs  # at once, since the first step may be long
        running = self._turns.whose_turn(self._running)
        self._backend.use_adapters(running[0].tokens.adapters)
        batch = pick(running, self._backend, self._costs, self._drafter)
        spans = [chunk.span() for chunk in batch]
        for chunk in batch if not self._backend.max_rollback else ():
            if chunk.draft:
                self._costs.record_save(self._backend.save_before_drafts(chunk.sequence.slot.index))
        if not self._run(spans):
            self._make_room()
            return []
        return self._record(batch, spans)

    def _admit(self) -> Iterator[Output]:
        for sequence in list(self._waiting):
            if self._is_crowded or not self._cache.has_free_slot:
                return
            if sequence.awaits_pictures:
                continue
            if sequence.pictures and (error := sequence.pictures.error):
                self._waiting.remove(sequence)
                yield Output(sequence.job.id, error=error)
            elif slot := self._slot_for(sequence):
                self._join(sequence, slot)
                yield from sequence.progress()

    def _slot_for(self, sequence: Sequence) -> Slot | None:
        """None while it has to wait. It waits for its pictures without a slot, which others can use meanwhile."""
        known = sequence.tokens.prefix(len(sequence.tokens) - 1)  # the last is always read again, for its logits
        if self._should_follow(known):
            return None
        if sequence.pictures and not _has_pictures_past(sequence.pictures, self._cache.reusable(known)):
            return None
        shared = 0 if self._backend.keeps_all else self._cache.longest_seen(known)
        slot = self._cache.acquire(known)
        if slot is None:
            self._is_crowded = True
        elif sequence.pictures and not _has_pictures_past(sequence.pictures, len(slot.tokens)):
            self._cache.release(slot)  # the cache gave less than it promised
            return None
        elif not self._backend.keeps_all:
            for place in places(
                sequence.prompt, sequence.job.ending.tokens, sequence.preamble, shared, len(slot.tokens)
            ):
                slot.want_checkpoint(place)
        return slot

    def _join(self, sequence: Sequence, slot: Slot) -> None:
        prompt = sequence.prompt
        slot.prompt_length = len(prompt)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(len(slot.tokens), len(prompt))
        self._waiting.remove(sequence)
        sequence.slot, sequence.last_step = slot, self._steps
        self._running.append(sequence)

    def _should_follow(self, tokens: Tokens) -> bool:
        """Whether a running sequence is about to compute a prefix that this one needs too."""
        for sequence in self._running:
            common = tokens.common_prefix(sequence.tokens) if sequence.is_reading else 0
            if common > sequence.depth and common >= self._cache.reusable(tokens) + WORTH_KEEPING:
                sequence.slot.want_checkpoint(common)
                return True
        return False

    def _run(self, spans: list[Span]) -> bool:
        seconds = self._backend.decode(spans)
        if seconds is not None:
            size = sum(len(span.tokens) for span in spans)
            self._costs.record(size, sum(span.start * len(span.tokens) for span in spans) // size, seconds)
            self._turns.record(seconds)
        return seconds is not None

    def _make_room(self) -> None:
        if self._cache.evict_one():
            return
        if len(self._running) == 1:
            raise RuntimeError("the engine has no room for a lone sequence that fits its context")
        youngest = self._running[-1]
        self._leave(youngest)
        self._waiting.insert(0, youngest)
        self._is_crowded = True

    def _record(self, batch: list[Chunk], spans: list[Span]) -> list[Output]:
        self._steps += 1
        outputs, row = [], 0
        for chunk, span in zip(batch, spans, strict=True):
            chunk.sequence.slot.extend(span.tokens, span.picture.media if span.picture else None)
            chunk.sequence.last_step = self._steps
            if not span.rows:
                outputs += chunk.sequence.progress()
            elif output := self._advance(chunk, row):
                outputs.append(output)
            row += span.rows
        return outputs

    def _advance(self, chunk: Chunk, row: int) -> Output | None:
        sequence = chunk.sequence
        try:
            confirmed = sequence.advance(row, chunk.draft)
            output = sequence.output()
        except InvalidRequest as error:
            confirmed, output = 0, Output(sequence.job.id, error=error)
        if self._backend.max_rollback:
            sequence.slot.rewind(sequence.depth - len(chunk.draft) + confirmed)
        elif confirmed < len(chunk.draft):
            sequence.slot.undo_step(chunk.count + len(chunk.draft))  # the next step reads again what was kept
        if output and output.finish:
            output = replace(output, finish=replace(output.finish, step_seconds=self._costs.curve(0)(1)))
        if output and output.is_last:
            self._leave(sequence)
        return output

    def _leave(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        sequence.slot.last_job = sequence.job.id
        self._cache.release(sequence.slot)
        self._is_crowded = False


def _has_pictures_past(pictures: Pictures, length: int) -> bool:
    pictures.encode_from(length)
    return not pictures.is_encoding and not pictures.error
