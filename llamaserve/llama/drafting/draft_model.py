"""Drafts with a small model of the same vocabulary, which has a slot for each of the target model's."""

import llama_cpp
import numpy as np

from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.drafting.source import SHORT_BACKLOG, WINDOW, Drafts, Source
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.speculation.model_drafter import MAX_MODEL_DRAFT
from llamaserve.scheduler.tokens import Tokens


class DraftModel(Source):
    def __init__(self, loaded: LoadedModel, target: LlamaBackend) -> None:
        self._backend, self._target = LlamaBackend(loaded), target
        self._slots = [Slot(self._backend, index, max_checkpoints=1) for index in range(self._backend.slots)]
        self._half_window = max(1, min(WINDOW, llama_cpp.llama_model_n_ctx_train(loaded.model) - MAX_MODEL_DRAFT) // 2)
        self._measure_speed()

    def set_in_use(self, in_use: bool) -> None:
        """Does nothing, since it runs only when it is asked to draft."""

    def observe_step(self, spans: list[Span]) -> None:
        """Does nothing, since it needs only the tokens."""

    def backlog(self, sequence: Sequence) -> int:
        window = self._window(sequence)
        return len(window) - window.common_prefix(self._slots[sequence.slot.index].tokens)

    def _window(self, sequence: Sequence) -> Tokens:
        """Returns the end of the conversation. Its start moves in jumps, since each move costs a new prefill."""
        start = max(0, len(sequence.tokens) // self._half_window - 1) * self._half_window
        n_vocab = self._backend.n_vocab
        return Tokens([id for id in sequence.tokens.ids[start:] if 0 <= id < n_vocab])

    def _catch_up(self, sequence: Sequence) -> bool:
        slot, window = self._slots[sequence.slot.index], self._window(sequence)
        slot.rewind(min(window.common_prefix(slot.tokens), max(0, len(window) - 1)))
        slot.requested_checkpoints.clear()
        if not self._backend.max_rollback:
            slot.request_checkpoint(len(window))
        n_past = len(slot.tokens)
        if len(window) - n_past > SHORT_BACKLOG:
            self._decode([Span(slot.index, n_past, window.ids[n_past:-1][: self._backend.max_batch], 0)])
        return 0 < len(window) - len(slot.tokens) <= SHORT_BACKLOG

    def _step(self, drafts: Drafts) -> bool:
        spans = []
        for sequence, draft in drafts.items():
            n_past = len(self._slots[sequence.slot.index].tokens)
            spans.append(Span(sequence.slot.index, n_past, draft[-1:] or self._window(sequence).ids[n_past:], 1))
        return self._decode(spans)

    def _logits(self, row: int) -> np.ndarray:
        return self._backend.logits(row)

    def _decode_dummies(self, size: int) -> None:
        self._backend.decode([Span(0, 0, [0] * size, 1)])
        self._backend.truncate(0, 0)

    def _decode(self, spans: list[Span]) -> bool:
        """Runs a step. If the KV cache is exhausted, it empties the longest other slot and returns False."""
        self._backend.set_threads(self._target.threads)
        if self._backend.decode(spans) is None:
            busy = {span.slot for span in spans}
            max(self._slots, key=lambda slot: 0 if slot.index in busy else len(slot.tokens)).rewind(0)
            return False
        for span in spans:
            self._slots[span.slot].extend(span.tokens)
        return True
