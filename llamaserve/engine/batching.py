"""Picks the work for one step, by what steps are known to cost."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llamaserve.engine.backend import Backend, Span
from llamaserve.engine.costs import StepCosts
from llamaserve.engine.sequence import Sequence
from llamaserve.engine.slots import Slot

_PAUSE_SECONDS = 0.1  # the longest that a stream should wait for another's prompt
_PAUSE_STEPS = 3  # or this many of its own steps, on a machine where that is longer
_PATIENCE = 4  # steps
_PLAIN_EVERY = 16  # steps
_MIN_CHUNK = 8
_FEW_TOKENS = 32
_LARGEST_WITH_DRAFTS = 64  # the cost of a larger step is not known to the token
_CLEAR_GAIN = 1.05  # estimates are noisy, so the plain step wins a near tie


@dataclass(eq=False)
class Seat:
    """A running sequence and its slot."""

    sequence: Sequence
    slot: Slot
    last_step: int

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

    @property
    def reads_all(self) -> bool:
        return self.count == self.seat.unread

    def span(self) -> Span:
        start = self.seat.depth
        tokens = self.seat.sequence.tokens[start : start + self.count] + self.draft
        return Span(self.seat.slot.index, start, tokens, 1 + len(self.draft) if self.reads_all else 0)


def pick(seats: list[Seat], backend: Backend, costs: StepCosts) -> list[Work]:
    if len(seats) == 1 and seats[0].unread == 1 and not seats[0].sequence.has_guess:
        return [Work(seats[0], 1)]  # the usual step, which has nothing to weigh
    streams = sorted((seat for seat in seats if not seat.is_reading), key=lambda seat: seat.last_step)
    latest_step = max(seat.last_step for seat in seats)
    readers = _in_reading_order(seats, latest_step)
    batch = _fill(streams, backend.max_batch)
    room = backend.max_batch - _size(batch)
    if batch and readers:
        room = min(room, _chunk_size(_size(batch), costs.curve(readers[0].depth), room))
    batch += _fill(readers, room)
    if readers and _size(batch) > _LARGEST_WITH_DRAFTS:
        return batch
    if not readers and latest_step % _PLAIN_EVERY == 0 and not any(seat.sequence.has_guess for seat in seats):
        return batch  # or one slow measure of the plain step would keep it from being tried again
    seconds = costs.curve(sum(work.seat.depth for work in batch) // len(batch))
    spare = min(backend.max_rows - len(batch), backend.max_batch - _size(batch)) if backend.rolls_back else 0
    return _with_drafts(batch if readers else _cheapest_share(batch, seconds), seconds, spare)


def _in_reading_order(seats: list[Seat], latest_step: int) -> list[Seat]:
    """The shortest first, except that none is passed over for long."""
    overdue = latest_step - _PATIENCE
    return sorted((seat for seat in seats if seat.is_reading), key=lambda seat: (seat.last_step > overdue, seat.unread))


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


def _cheapest_share(streams: list[Work], seconds: Callable[[int], float]) -> list[Work]:
    """All the streams, or those that have waited longest, where kernels make it quicker to take turns."""

    def rate(count: int) -> float:
        return count / seconds(_size(streams[:count])) * (_CLEAR_GAIN if count == len(streams) else 1)

    return streams[: max(range(1, len(streams) + 1), key=rate)]


def _with_drafts(batch: list[Work], seconds: Callable[[int], float], spare: int) -> list[Work]:
    """Adds the likeliest guesses, as many as make each token cheapest."""
    ready = (work for work in batch if work.reads_all and not work.seat.slot.wanted_checkpoints)
    drafts = {work: work.seat.sequence.propose(spare) for work in ready}
    guesses = [(chance, work) for work, draft in drafts.items() for chance in draft.chances]
    guesses.sort(key=lambda guess: -guess[0])

    # Tokens that must be read anyway are no part of the bargain, so what they add to a plain step is left out.
    size, expected = _size(batch), float(len(batch))
    sunk = max(0, seconds(size) - seconds(len(batch)))
    best_cost, drafted = (seconds(size) - sunk) / expected / _CLEAR_GAIN, 0
    for count, (chance, _) in enumerate(guesses[:spare], start=1):
        expected += chance
        doubt = 1 if chance else _CLEAR_GAIN  # padding gains nothing else, so its saving must be beyond the noise
        if (cost := (doubt * seconds(size + count) - sunk) / expected) < best_cost:
            best_cost, drafted = cost, count

    for _, work in guesses[:drafted]:
        work.draft.append(drafts[work].tokens[len(work.draft)])
    return batch
