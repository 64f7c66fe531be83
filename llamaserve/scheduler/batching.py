"""Picks the tokens of one step: decodes first, then chunks of prefills, then the drafts that pay.

The constants here were chosen by hand, and checked with `benchmarks/` on two CPU cores.
"""

from dataclasses import dataclass, field

from llamaserve.scheduler.backend import Backend, MediaRows, Span
from llamaserve.scheduler.sequence import Draft, Sequence
from llamaserve.scheduler.speculation.lookup import Drafter
from llamaserve.scheduler.step_costs import CLEAR_GAIN, CostCurve, StepCosts
from llamaserve.scheduler.tokens import AdapterSet

_MAX_STALL_SECONDS = 0.1  # the longest that a decode should wait for another sequence's prefill
_MAX_STALL_STEPS = 3  # or this many of its own steps, on a machine where that is longer
_MAX_SKIPPED_STEPS = 4  # after which a long prefill goes before shorter ones
_PLAIN_STEP_EVERY = 16  # steps
_CHUNK_MULTIPLE = 8  # tokens; whole groups suit the kernels best
_MAX_SIZE_WITH_DRAFTS = 64  # the cost of a larger step is not known to the token
_TURN_STEPS, _TURN_SECONDS = 16, 1.0  # an adapter set's turn ends with whichever comes first

Batch = dict[Sequence, Span]


class AdapterTurns:
    """Lets sets of LoRA adapters take turns of several steps, since a step runs under one set and a change is slow."""

    def __init__(self) -> None:
        self._queue: list[AdapterSet] = []  # the first has the turn
        self._steps, self._seconds = 0, 0.0  # of this turn

    def whose_turn(self, running: list[Sequence]) -> list[Sequence]:
        """Returns the sequences whose adapter set has the turn, which it first passes on if it is used up."""
        wanted = dict.fromkeys(sequence.tokens.adapters for sequence in running)
        if len(wanted) == 1:
            self._queue = list(wanted)
            self._steps, self._seconds = 0, 0
            return running
        previous = self._queue[0] if self._queue else None
        queue = [adapters for adapters in dict.fromkeys([*self._queue, *wanted]) if adapters in wanted]
        if queue[0] == previous and (self._steps >= _TURN_STEPS or self._seconds >= _TURN_SECONDS):
            queue.append(queue.pop(0))
        if queue[0] != previous:
            self._steps, self._seconds = 0, 0
        self._queue = queue
        return [sequence for sequence in running if sequence.tokens.adapters == queue[0]]

    def record(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds


@dataclass(eq=False)
class _Chunk:
    """One sequence's share of the step that is being picked: `count` of its pending tokens, and then a draft."""

    sequence: Sequence
    count: int
    draft: list[int] = field(default_factory=list)

    @property
    def reaches_last_token(self) -> bool:
        return self.count == self.sequence.n_pending

    def span(self) -> Span:
        sequence, start = self.sequence, self.sequence.n_past
        ids = sequence.tokens.ids[start : start + self.count] + self.draft
        n_logits = 1 + len(self.draft) if self.reaches_last_token else 0
        if sequence.pictures and (media := sequence.next_media):
            picture = MediaRows(media, sequence.pictures.encoded(media), start - media.start)
            return Span(sequence.slot.index, sequence.tokens.position(media.start), ids, n_logits, picture)
        return Span(sequence.slot.index, sequence.tokens.position(start), ids, n_logits)


def pick_batch(running: list[Sequence], backend: Backend, costs: StepCosts, drafter: Drafter | None) -> Batch:
    """Returns the next step. A picture can't share one with tokens, so whichever has waited longer goes first."""
    at_pictures = [sequence for sequence in running if sequence.pictures and sequence.next_media]
    at_text = [sequence for sequence in running if sequence not in at_pictures]
    if at_pictures:
        longest_waiting = min((*at_pictures, *at_text), key=lambda sequence: sequence.last_step)
        if longest_waiting in at_pictures:
            return {longest_waiting: _picture_chunk(longest_waiting, at_text, backend, costs).span()}
    return {chunk.sequence: chunk.span() for chunk in _text_chunks(at_text, backend, costs, drafter)}


def max_step_size(n_decode: int, seconds: CostCurve, max_batch: int) -> int:
    """Returns the most tokens that a step may have without stalling the `n_decode` decode tokens in it for too long."""
    allowed = max(_MAX_STALL_SECONDS, _MAX_STALL_STEPS * seconds(n_decode))
    size = (n_decode // _CHUNK_MULTIPLE + 2) * _CHUNK_MULTIPLE  # so the prefill advances, even if that stalls
    while size < max_batch and seconds(size + _CHUNK_MULTIPLE) <= allowed:
        size += _CHUNK_MULTIPLE
    return min(size, max_batch)


def _picture_chunk(sequence: Sequence, others: list[Sequence], backend: Backend, costs: StepCosts) -> _Chunk:
    """Returns the next rows of a picture: few while others decode, unless the model must take them all at once."""
    media, budget = sequence.next_media, backend.max_batch
    assert media
    n_decode = sum(not other.is_prefill for other in others)
    if media.is_causal and n_decode:
        budget = max_step_size(n_decode, costs.curve(sequence.n_past), budget)
    return _Chunk(sequence, min(budget, media.end - sequence.n_past))


def _text_chunks(running: list[Sequence], backend: Backend, costs: StepCosts, drafter: Drafter | None) -> list[_Chunk]:
    def may_have_draft(sequence: Sequence) -> bool:
        return drafter is not None and (sequence.job.grammar is not None or drafter.has_draft(sequence))

    if len(running) == 1 and running[0].n_pending == 1 and not may_have_draft(running[0]):
        return [_Chunk(running[0], 1)]  # the usual step, which has nothing to weigh

    # Decodes go in the order of their waits. Prefills go shortest first, except that none is passed over for long.
    latest_step = max(sequence.last_step for sequence in running)
    decodes = [sequence for sequence in running if not sequence.is_prefill]
    decodes.sort(key=lambda sequence: sequence.last_step)
    prefills = [sequence for sequence in running if sequence.is_prefill]
    prefills.sort(key=lambda sequence: (latest_step - sequence.last_step < _MAX_SKIPPED_STEPS, sequence.n_pending))

    chunks, step_size = _fill(decodes, backend.max_batch), backend.max_batch
    if chunks and prefills:
        step_size = max_step_size(_size(chunks), costs.curve(prefills[0].n_past), step_size)
    chunks += _fill(prefills, step_size - _size(chunks))
    if prefills and _size(chunks) > _MAX_SIZE_WITH_DRAFTS:
        return chunks
    if not prefills and latest_step % _PLAIN_STEP_EVERY == 0 and not any(map(may_have_draft, running)):
        return chunks  # all decodes and no draft. This is timed now and then, in case its last time was bad luck.

    seconds = costs.curve(sum(chunk.sequence.n_past for chunk in chunks) // len(chunks))
    spare = min(backend.max_logits - len(chunks), backend.max_batch - _size(chunks))
    if not prefills:
        chunks = _fastest_subset(chunks, seconds)
    if drafter and spare > 0:
        is_recurrent = not backend.max_rollback  # it undoes a draft of any length from a saved state
        drafts = _propose_drafts(chunks, drafter, spare if is_recurrent else min(spare, backend.max_rollback))
        switch = costs.switch_cost(seconds) if _size(chunks) == 1 else 0
        _add_drafts(chunks, drafts, spare, seconds, switch, costs if is_recurrent else None)
    return chunks


def _fill(sequences: list[Sequence], budget: int) -> list[_Chunk]:
    """Shares out `budget` tokens in order. A chunk ends before a picture, and where a checkpoint is to be saved."""
    chunks = []
    for sequence in sequences:
        to_checkpoints = (length - sequence.n_past for length in sequence.slot.requested_checkpoints)
        count = min(budget, sequence.n_pending_text, *to_checkpoints)
        if count:
            chunks.append(_Chunk(sequence, count))
            budget -= count
    return chunks


def _size(chunks: list[_Chunk]) -> int:
    return sum(chunk.count for chunk in chunks)


def _fastest_subset(decodes: list[_Chunk], seconds: CostCurve) -> list[_Chunk]:
    """Returns all the decodes, or only the first few where the kernels make it clearly faster to take turns."""

    def tokens_per_second(count: int) -> float:
        rate = count / seconds(_size(decodes[:count]))
        return rate * CLEAR_GAIN if count == len(decodes) else rate

    return decodes[: max(range(1, len(decodes) + 1), key=tokens_per_second)]


def _propose_drafts(chunks: list[_Chunk], drafter: Drafter, limit: int) -> dict[_Chunk, Draft]:
    """Returns a draft of at most `limit` tokens for each chunk that will be sampled in this step."""
    ready = [chunk for chunk in chunks if chunk.reaches_last_token and not chunk.sequence.slot.requested_checkpoints]
    drafts = drafter.propose([chunk.sequence for chunk in ready], limit)
    return {chunk: chunk.sequence.fit_draft(draft, limit) for chunk, draft in zip(ready, drafts, strict=True)}


def _add_drafts(
    chunks: list[_Chunk],
    drafts: dict[_Chunk, Draft],
    spare: int,
    seconds: CostCurve,
    switch: float,
    undo_costs: StepCosts | None,
) -> None:
    """Adds to the chunks the n likeliest draft tokens, for the n up to `spare` that makes an output token cheapest.

        cost(n) = (seconds(size + n) - prefill + switch + undo(n)) / (len(chunks) + the sum of the n probabilities)

    `prefill` is what the prompt tokens add to a step of one token a chunk. They must run anyway, so they don't count.
    `switch` is what the next steps lose because this one has another size.
    `undo` is a recurrent model's cost of taking drafts back; `undo_costs` is None for a model that just truncates.
    A draft ends in padding, with a probability of 0, which is added only where the kernels make a larger step cheaper.
    Under `speculation: always` a draft `is_required`, and is added whatever it costs.
    """
    candidates = []
    for chunk, draft in drafts.items():
        undo = undo_costs.undo_cost(draft.probs, chunk.count, seconds) if undo_costs else [0.0] * len(draft.probs)
        candidates += [(prob, undo_seconds, chunk) for prob, undo_seconds in zip(draft.probs, undo, strict=True)]
    candidates.sort(key=lambda candidate: -candidate[0])

    size = _size(chunks)
    prefill = max(0, seconds(size) - seconds(len(chunks)))
    expected_tokens, total_undo = float(len(chunks)), 0.0
    best_n, best_cost = 0, (seconds(size) - prefill) / expected_tokens / CLEAR_GAIN
    for n, (prob, undo_seconds, chunk) in enumerate(candidates[:spare], start=1):
        expected_tokens += prob
        total_undo += undo_seconds
        step_seconds = seconds(size + n)
        if not prob:
            step_seconds *= CLEAR_GAIN  # padding gains no token, so its saving must be beyond the noise
        cost = (step_seconds - prefill + switch + total_undo) / expected_tokens
        if cost < best_cost or (prob and drafts[chunk].is_required):
            best_n, best_cost = n, cost
    for _, _, chunk in candidates[:best_n]:
        chunk.draft.append(drafts[chunk].tokens[len(chunk.draft)])
