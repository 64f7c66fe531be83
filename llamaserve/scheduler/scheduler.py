"""Continuous batching: between steps, sequences are admitted, preempted and finished."""

from dataclasses import replace

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Output
from llamaserve.scheduler.backend import Backend, Span
from llamaserve.scheduler.batching import AdapterTurns, Batch, pick_batch
from llamaserve.scheduler.caching.checkpoints import checkpoint_lengths
from llamaserve.scheduler.caching.prefix_cache import MIN_WORTH_CACHING, PrefixCache
from llamaserve.scheduler.caching.read_ahead import NextPrompt, ReadAhead
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.speculation.lookup import Drafter
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.scheduler.tokens import Tokens


class Scheduler:
    """Runs sequences on one backend, a step at a time.

    No cells are reserved: any sequence may use the whole KV cache, and the youngest is preempted when that runs out.
    """

    def __init__(self, backend: Backend, cache: PrefixCache, costs: StepCosts, drafter: Drafter | None) -> None:
        self._backend = backend
        self._cache = cache
        self._costs = costs
        self._drafter = drafter
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []  # oldest first
        self._kv_exhausted = False  # while it is set, nothing is admitted; a sequence that finishes clears it
        self._steps = 0
        self._adapter_turns = AdapterTurns()
        self._read_ahead = ReadAhead(backend, cache, costs, self._decode)

    @property
    def has_work(self) -> bool:
        """Whether a step could do anything now. Sequences that wait for their pictures don't count."""
        if self._running:
            return True
        if self._waiting:
            return not all(sequence.waits_for_pictures for sequence in self._waiting)
        return bool(self._read_ahead.queue)

    def add(self, sequences: list[Sequence]) -> None:
        self._waiting += sequences

    def read_ahead(self, prompt: NextPrompt) -> None:
        """Queues the start of a conversation's next prompt, to be prefilled while there is nothing else to do."""
        self._read_ahead.queue.append(prompt)

    def cancel(self, job: int) -> None:
        for sequence in [sequence for sequence in self._waiting if sequence.job.id == job]:
            self._waiting.remove(sequence)
            if sequence.pictures:
                sequence.pictures.cancel()
        for sequence in [sequence for sequence in self._running if sequence.job.id == job]:
            self._release(sequence)

    def step(self) -> list[Output]:
        """Runs the model at most once, and returns what that added to the replies."""
        outputs = self._admit()
        if outputs:
            return outputs  # errors and progress go out at once, since the first step may be long
        batch = self._schedule()
        if not batch or not self._run(batch):
            return []
        return self._postprocess(batch)

    def _admit(self) -> list[Output]:
        """Gives slots to waiting sequences, in order. Returns their first progress, or their pictures' errors."""
        outputs = []
        for sequence in list(self._waiting):
            if self._kv_exhausted or not self._cache.has_free_slot:
                break
            if sequence.waits_for_pictures:
                continue
            if sequence.pictures and sequence.pictures.error:
                self._waiting.remove(sequence)
                outputs.append(Output(sequence.job.id, error=sequence.pictures.error))
            elif slot := self._acquire_slot(sequence):
                self._waiting.remove(sequence)
                self._running.append(sequence)
                sequence.start(slot, self._steps)
                outputs += sequence.prefill_progress()
        return outputs

    def _acquire_slot(self, sequence: Sequence) -> Slot | None:
        """Returns a slot that holds the sequence's cached prefix, or None if the sequence has to wait.

        It waits for its pictures without a slot, which others can use meanwhile.
        """
        prefix = sequence.tokens.prefix(len(sequence.tokens) - 1)  # the last token always runs again, for its logits
        if self._waits_for_shared_prefix(prefix):
            return None
        if sequence.pictures and not sequence.request_pictures(self._cache.reusable_prefix(prefix)):
            return None
        needs_checkpoints = not self._backend.has_full_attention
        n_shared = self._cache.longest_common_prefix(prefix) if needs_checkpoints else 0
        slot = self._cache.acquire(prefix, sequence.preamble)
        if slot is None:
            self._kv_exhausted = True
            return None
        if not sequence.request_pictures(len(slot.tokens)):
            self._cache.release(slot)  # the cache gave less than it promised, so more pictures must be encoded
            return None
        if needs_checkpoints:
            markers = sequence.job.ending.tokens
            for length in checkpoint_lengths(sequence.prompt, markers, sequence.preamble, n_shared, len(slot.tokens)):
                slot.request_checkpoint(length)
        return slot

    def _waits_for_shared_prefix(self, tokens: Tokens) -> bool:
        """Returns whether a running sequence is about to prefill a prefix of these, and asks it to checkpoint there."""
        for sequence in self._running:
            common = tokens.common_prefix(sequence.tokens) if sequence.is_prefill else 0
            if common > sequence.n_past and common >= self._cache.reusable_prefix(tokens) + MIN_WORTH_CACHING:
                sequence.slot.request_checkpoint(common)
                return True
        return False

    def _schedule(self) -> Batch:
        """Picks the tokens of the next step. With no sequence to serve, it reads ahead and returns an empty batch."""
        if not self._running:
            if not self._waiting:
                self._read_ahead.step()
            return {}
        running = self._adapter_turns.whose_turn(self._running)
        self._backend.use_adapters(running[0].tokens.adapters)
        return pick_batch(running, self._backend, self._costs, self._drafter)

    def _run(self, batch: Batch) -> bool:
        """Runs the batch and records its cost. If the KV cache is exhausted, it frees cells and returns False."""
        spans = list(batch.values())
        if not self._backend.max_rollback:
            for span in spans:
                if span.draft:
                    self._costs.record_save(self._backend.save_before_drafts(span.slot))
        seconds = self._decode(spans)
        if seconds is None:
            if not self._cache.evict_one():
                self._preempt_youngest()
            return False
        size = sum(len(span.tokens) for span in spans)
        mean_n_past = sum(span.start * len(span.tokens) for span in spans) // size
        self._costs.record(size, mean_n_past, seconds)
        self._adapter_turns.record(seconds)
        return True

    def _decode(self, spans: list[Span]) -> float | None:
        seconds = self._backend.decode(spans)
        if seconds is not None and self._drafter:
            self._drafter.observe_step(spans)
        return seconds

    def _postprocess(self, batch: Batch) -> list[Output]:
        """Appends each span to its slot, and samples for the sequences that got logits."""
        self._steps += 1
        outputs, first_row = [], 0
        for sequence, span in batch.items():
            sequence.slot.extend(span.tokens, span.picture.media if span.picture else None)
            sequence.last_step = self._steps
            if not span.n_logits:
                outputs += sequence.prefill_progress()
            elif output := self._sample(sequence, span, first_row):
                outputs.append(output)
            first_row += span.n_logits
        return outputs

    def _sample(self, sequence: Sequence, span: Span, first_row: int) -> Output | None:
        """Samples a sequence's tokens, takes its rejected draft back, and releases its slot if the reply has ended."""
        draft = span.draft
        try:
            n_rejected = len(draft) - sequence.sample_and_verify(first_row, draft)
            output = sequence.take_output()
        except InvalidRequest as error:
            n_rejected = len(draft)
            output = Output(sequence.job.id, error=error)
        if n_rejected and self._backend.max_rollback:
            sequence.slot.rewind(sequence.n_past - n_rejected)
        elif n_rejected:
            sequence.slot.undo_step(len(span.tokens))  # the next step runs the accepted tokens again
        if output and output.finish:
            output = replace(output, finish=replace(output.finish, step_seconds=self._costs.curve(0)(1)))
        if output and output.is_last:
            self._release(sequence)
        return output

    def _preempt_youngest(self) -> None:
        """Sends the youngest sequence back to wait. Its slot becomes idle, so the next step can evict it."""
        if len(self._running) == 1:
            raise RuntimeError("the engine has no room for a lone sequence that fits its context")
        youngest = self._running[-1]
        self._release(youngest)
        self._waiting.insert(0, youngest)
        self._kv_exhausted = True

    def _release(self, sequence: Sequence) -> None:
        """Stops running a sequence, and hands its slot back to the prefix cache with its tokens still in it."""
        self._running.remove(sequence)
        sequence.slot.last_job = sequence.job.id
        self._cache.release(sequence.slot)
        self._kv_exhausted = False
