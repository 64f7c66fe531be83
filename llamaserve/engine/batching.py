"""Picks the work for one step, by what steps are known to cost."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llamaserve.engine.backend import Backend, Span
from llamaserve.engine.costs import StepCosts
from llamaserve.engine.sequence import Sequence
from llamaserve.engine.slots import Slot

_PAUSE_SECONDS = 0.1  # the longest that a stream should wait for another's prompt
_PAUSE_STEPS = 3  # or this many of its own steps, on a machine where that is longer
_MIN_CHUNK = 8
_FEW_TOKENS = 32
_CLEAR_GAIN = 1.05  # estimates are noisy, so the plain step wins a near tie


@dataclass(eq=False)
class Seat:
    """A running sequence and its slot."""

    sequence: Sequence
    slot: Slot
    last_step: int = 0

    @property
    def depth(self) -> int:
        return len(self.slot.tokens)

    @property
    def unread(self) -> int:
        return len(self.sequence.tokens) - self.depth

    @property
    def is_reading(self) -> bool:
        return not self.sequence.is_streaming or self.unread > _FEW_TOKENS


@dataclass(eq=False)
class Work:
    seat: Seat
    count: int  # of the seat's unread tokens
    draft: list[int] = field(default_factory=list)

    def span(self) -> Span:
        start = self.seat.depth
        tokens = self.seat.sequence.tokens[start : start + self.count] + self.draft
        return Span(self.seat.slot.index, start, tokens, 1 + len(self.draft) if self.count == self.seat.unread else 0)


def pick(seats: list[Seat], backend: Backend, costs: StepCosts) -> list[Work]:
    streams = sorted((seat for seat in seats if not seat.is_reading), key=lambda seat: seat.last_step)
    readers = sorted((seat for seat in seats if seat.is_reading), key=lambda seat: seat.unread)
    batch = _fill(streams, backend.max_batch)
    if readers:
        room = backend.max_batch - _size(batch)
        if batch:
            room = min(room, _chunk_size(_size(batch), costs.curve(readers[0].depth), room))
        return batch + _fill(readers, room)
    seconds = costs.curve(sum(seat.depth for seat in streams) // len(streams))
    spare = min(backend.max_rows - len(batch), backend.max_batch - _size(batch)) if backend.rolls_back else 0
    return _most_productive(batch, seconds, spare)


def _fill(seats: list[Seat], room: int) -> list[Work]:
    batch = []
    for seat in seats:
        to_checkpoint = (length - seat.depth for length in seat.slot.wanted_checkpoints)
        if count := min(room, seat.unread, *to_checkpoint):
            batch.append(Work(seat, count))
            room -= count
    return batch


def _size(batch: list[Work]) -> int:
    return sum(work.count for work in batch)


def _chunk_size(streaming: int, seconds: Callable[[int], float], room: int) -> int:
    allowed = max(_PAUSE_SECONDS, _PAUSE_STEPS * seconds(streaming))
    # Whole groups of tokens suit the kernels best.
    size = (streaming // _MIN_CHUNK + 2) * _MIN_CHUNK
    while size < room and seconds(size + _MIN_CHUNK) <= allowed:
        size += _MIN_CHUNK
    return size - streaming


def _most_productive(batch: list[Work], seconds: Callable[[int], float], spare: int) -> list[Work]:
    """The most expected tokens a second: every stream, or fewer of them, or every stream with its likeliest drafts."""
    drafts = {work: work.seat.sequence.propose(spare) for work in batch if _may_draft(work)}
    guesses = [(chance, work) for work, draft in drafts.items() for chance in draft.chances]
    guesses.sort(key=lambda guess: -guess[0])

    size, expected = _size(batch), float(len(batch))
    best_rate, width, drafted = _CLEAR_GAIN * expected / seconds(size), len(batch), 0
    for fewer in range(1, len(batch)):
        if (rate := fewer / seconds(_size(batch[:fewer]))) > best_rate:
            best_rate, width = rate, fewer
    for count, (chance, _) in enumerate(guesses[:spare], start=1):
        expected += chance
        if (rate := expected / seconds(size + count)) > best_rate:
            best_rate, width, drafted = rate, len(batch), count

    for _, work in guesses[:drafted]:
        work.draft.append(drafts[work].tokens[len(work.draft)])
    return batch[:width]


def _may_draft(work: Work) -> bool:
    return work.count == work.seat.unread and not work.seat.slot.wanted_checkpoints
