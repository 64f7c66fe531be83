"""Picks the work for one step, by what steps are known to cost."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llamaserve.scheduler.backend import Backend, MediaRows, Span
from llamaserve.scheduler.sequence import Draft, Sequence
from llamaserve.scheduler.speculation.lookup import Drafter
from llamaserve.scheduler.step_costs import CLEAR_GAIN, StepCosts

_PAUSE_SECONDS = 0.1  # the longest that a stream should wait for another's prompt
_PAUSE_STEPS = 3  # or this many of its own steps, on a machine where that is longer
_PATIENCE = 4  # steps
_PLAIN_EVERY = 16  # steps
_MIN_CHUNK = 8
_LARGEST_WITH_DRAFTS = 64  # the cost of a larger step is not known to the token


@dataclass(eq=False)
class Chunk:
    """One sequence's share of a step."""

    sequence: Sequence
    count: int  # of the sequence's unread tokens
    draft: list[int] = field(default_factory=list)

    @property
    def reads_all(self) -> bool:
        return self.count == self.sequence.unread

    def span(self) -> Span:
        tokens, start = self.sequence.tokens, self.sequence.depth
        ids = tokens.ids[start : start + self.count] + self.draft
        slot, rows = self.sequence.slot.index, 1 + len(self.draft) if self.reads_all else 0
        if (pictures := self.sequence.pictures) and (media := self.sequence.media_at_hand):
            picture = MediaRows(media, pictures.encoded(media), start - media.start)
            return Span(slot, tokens.position(media.start), ids, rows, picture)
        return Span(slot, tokens.position(start), ids, rows)


def pick(running: list[Sequence], backend: Backend, costs: StepCosts, drafter: Drafter | None) -> list[Chunk]:
    """A picture's rows can't share a step with tokens, so the two take turns."""
    at_pictures = [sequence for sequence in running if sequence.pictures and sequence.media_at_hand]
    at_text = [sequence for sequence in running if sequence not in at_pictures] if at_pictures else running
    if at_pictures and (first := min((*at_pictures, *at_text), key=lambda each: each.last_step)) in at_pictures:
        return [_picture_chunk(first, at_text, backend, costs)]
    return _pick_text(at_text, backend, costs, drafter)


def _picture_chunk(sequence: Sequence, others: list[Sequence], backend: Backend, costs: StepCosts) -> Chunk:
    media, room = sequence.media_at_hand, backend.max_batch
    assert media
    if media.is_causal and (streaming := sum(not other.is_reading for other in others)):
        room = min(room, chunk_size(streaming, costs.curve(sequence.depth), room) + streaming)
    return Chunk(sequence, min(room, media.end - sequence.depth))


def _pick_text(running: list[Sequence], backend: Backend, costs: StepCosts, drafter: Drafter | None) -> list[Chunk]:
    def has_guess(sequence: Sequence) -> bool:
        return drafter is not None and (sequence.job.grammar is not None or drafter.has_guess(sequence))

    if len(running) == 1 and running[0].unread == 1 and not has_guess(running[0]):
        return [Chunk(running[0], 1)]  # the usual step, which has nothing to weigh
    streams = sorted(
        (sequence for sequence in running if not sequence.is_reading), key=lambda sequence: sequence.last_step
    )
    latest_step = max(sequence.last_step for sequence in running)
    readers = _in_reading_order(running, latest_step)
    batch = _fill(streams, backend.max_batch)
    room = backend.max_batch - _size(batch)
    if batch and readers:
        room = min(room, chunk_size(_size(batch), costs.curve(readers[0].depth), room))
    batch += _fill(readers, room)
    if readers and _size(batch) > _LARGEST_WITH_DRAFTS:
        return batch
    if not readers and latest_step % _PLAIN_EVERY == 0 and not any(map(has_guess, running)):
        return batch  # or one slow measure of the plain step would keep it from being tried again
    seconds = costs.curve(sum(chunk.sequence.depth for chunk in batch) // len(batch))
    spare = min(backend.max_rows - len(batch), backend.max_batch - _size(batch))
    batch = batch if readers else _cheapest_share(batch, seconds)
    if drafter and (limit := min(spare, backend.max_rollback or spare)) > 0:
        drafts = _drafts(batch, drafter, limit)
        undo = {
            chunk: [0.0] * limit if backend.max_rollback else costs.undo_cost(draft.chances, chunk.count, seconds)
            for chunk, draft in drafts.items()
        }
        _add_drafts(batch, drafts, undo, seconds, spare)
    return batch


def _in_reading_order(running: list[Sequence], latest_step: int) -> list[Sequence]:
    """The shortest first, except that none is passed over for long."""
    overdue = latest_step - _PATIENCE
    return sorted(
        (sequence for sequence in running if sequence.is_reading),
        key=lambda sequence: (sequence.last_step > overdue, sequence.unread),
    )


def _fill(running: list[Sequence], room: int) -> list[Chunk]:
    batch = []
    for sequence in running:
        to_checkpoint = (length - sequence.depth for length in sequence.slot.wanted_checkpoints)
        if count := min(room, sequence.unread_text, *to_checkpoint):
            batch.append(Chunk(sequence, count))
            room -= count
    return batch


def _size(batch: list[Chunk]) -> int:
    return sum(chunk.count for chunk in batch)


def chunk_size(streaming: int, seconds: Callable[[int], float], room: int) -> int:
    allowed = max(_PAUSE_SECONDS, _PAUSE_STEPS * seconds(streaming))
    # Whole groups of tokens suit the kernels best.
    size = (streaming // _MIN_CHUNK + 2) * _MIN_CHUNK
    while size < room and seconds(size + _MIN_CHUNK) <= allowed:
        size += _MIN_CHUNK
    return size - streaming


def _cheapest_share(streams: list[Chunk], seconds: Callable[[int], float]) -> list[Chunk]:
    """All the streams, or those that have waited longest, where kernels make it quicker to take turns."""

    def rate(count: int) -> float:
        return count / seconds(_size(streams[:count])) * (CLEAR_GAIN if count == len(streams) else 1)

    return streams[: max(range(1, len(streams) + 1), key=rate)]


def _drafts(batch: list[Chunk], drafter: Drafter, limit: int) -> dict[Chunk, Draft]:
    ready = [chunk for chunk in batch if chunk.reads_all and not chunk.sequence.slot.wanted_checkpoints]
    guesses = drafter.propose([chunk.sequence for chunk in ready], limit)
    return {chunk: chunk.sequence.draft_from(guess, limit) for chunk, guess in zip(ready, guesses, strict=True)}


def _add_drafts(
    batch: list[Chunk],
    drafts: dict[Chunk, Draft],
    undo: dict[Chunk, list[float]],
    seconds: Callable[[int], float],
    spare: int,
) -> None:
    """Adds the likeliest guesses, as many as make each token cheapest."""
    guesses = [
        (chance, extra, chunk)
        for chunk, draft in drafts.items()
        for chance, extra in zip(draft.chances, undo[chunk], strict=False)
    ]
    guesses.sort(key=lambda guess: -guess[0])
    # Tokens that must be read anyway are no part of the bargain, so what they add to a plain step is left out.
    size, expected = _size(batch), float(len(batch))
    beside = -max(0, seconds(size) - seconds(len(batch)))
    best_cost, drafted = (seconds(size) + beside) / expected / CLEAR_GAIN, 0
    for count, (chance, extra, chunk) in enumerate(guesses[:spare], start=1):
        expected, beside = expected + chance, beside + extra
        doubt = 1 if chance else CLEAR_GAIN  # padding gains nothing else, so its saving must be beyond the noise
        cost = (doubt * seconds(size + count) + beside) / expected
        if cost < best_cost or (chance and drafts[chunk].is_wanted):
            best_cost, drafted = cost, count
    for *_, chunk in guesses[:drafted]:
        chunk.draft.append(drafts[chunk].tokens[len(chunk.draft)])
