"""A small model of the same vocabulary, with a slot for each of the large one's."""

import llama_cpp
import numpy as np

from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.drafting.source import SHORT_BACKLOG, WINDOW, Guesses, Source
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.speculation.model_drafter import LONGEST
from llamaserve.scheduler.tokens import Tokens


class DraftModel(Source):
    def __init__(self, loaded: LoadedModel, target: LlamaBackend) -> None:
        self._backend, self._target = LlamaBackend(loaded), target
        self._slots = [Slot(self._backend, index, most_checkpoints=1) for index in range(self._backend.slots)]
        self._half = max(1, min(WINDOW, llama_cpp.llama_model_n_ctx_train(loaded.model) - LONGEST) // 2)
        self._measure()

    def set_in_use(self, in_use: bool) -> None:
        """It reads only when it is asked to guess."""

    def backlog(self, sequence: Sequence) -> int:
        known = self._known(sequence)
        return len(known) - known.common_prefix(self._slots[sequence.slot.index].tokens)

    def _known(self, sequence: Sequence) -> Tokens:
        """The end of the conversation. Its start moves in jumps, since each move is read again."""
        start, width = max(0, len(sequence.tokens) // self._half - 1) * self._half, self._backend.width
        return Tokens([id for id in sequence.tokens.ids[start:] if 0 <= id < width])

    def _catch_up(self, sequence: Sequence) -> bool:
        slot, known = self._slots[sequence.slot.index], self._known(sequence)
        slot.rewind(min(known.common_prefix(slot.tokens), max(0, len(known) - 1)))
        slot.wanted_checkpoints.clear()
        if not self._backend.max_rollback:
            slot.want_checkpoint(len(known))
        if len(known) - (depth := len(slot.tokens)) > SHORT_BACKLOG:
            self._read([Span(slot.index, depth, known.ids[depth:-1][: self._backend.max_batch], 0)])
        return 0 < len(known) - len(slot.tokens) <= SHORT_BACKLOG

    def _step(self, guesses: Guesses) -> bool:
        spans = []
        for sequence, guess in guesses.items():
            depth = len(self._slots[sequence.slot.index].tokens)
            spans.append(Span(sequence.slot.index, depth, guess[-1:] or self._known(sequence).ids[depth:], 1))
        return self._read(spans)

    def _logits(self, row: int) -> np.ndarray:
        return self._backend.logits(row)

    def _read_blanks(self, size: int) -> None:
        self._backend.decode([Span(0, 0, [0] * size, 1)])
        self._backend.truncate(0, 0)

    def _read(self, spans: list[Span]) -> bool:
        self._backend.set_threads(self._target.threads)
        if self._backend.decode(spans) is None:
            busy = {span.slot for span in spans}
            max(self._slots, key=lambda slot: (slot.index not in busy) * len(slot.tokens)).rewind(0)
            return False
        for span in spans:
            self._slots[span.slot].extend(span.tokens)
        return True
