"""A model's MTP head. From a token, and the model's hidden state before it, it predicts the next token and state."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.batch import Batch
from llamaserve.llama.drafting.source import SHORT_BACKLOG, WINDOW, Guesses, Source
from llamaserve.llama.loading.header import read_header
from llamaserve.llama.loading.model import LoadedModel, shares_cache
from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.sequence import Sequence


@dataclass
class _History:
    """The latest tokens that the model read in one slot, each with the state after it."""

    start: int = 0  # a position
    ids: list[int] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)
    read: int = 0  # how many of them the head has, counting the first, which it can't read

    def write(self, start: int, ids: list[int], states: np.ndarray) -> None:
        kept = start - self.start
        if not 0 <= kept <= len(self.ids):  # the slot has changed hands, or a picture came between
            self.start, kept = start, 0
        self.ids[kept:], self.states[kept:], self.read = ids, states, min(self.read, kept)
        if len(self.ids) > WINDOW:
            del self.ids[: WINDOW // 2], self.states[: WINDOW // 2]
            self.start, self.read = self.start + WINDOW // 2, 0

    def length_before_last(self, sequence: Sequence) -> int:
        """How many of these come before the sequence's last token; 0 unless they reach it."""
        length = sequence.tokens.position(len(sequence.tokens) - 1) - self.start
        return (
            length if 0 < length <= len(self.ids) and self.ids[length - 1 : length] == sequence.tokens.ids[-2:-1] else 0
        )


class MtpHead(Source):
    """Qwen's kind has a KV cache of its own. Gemma's reads the model's, and so needs no history."""

    def __init__(self, loaded: LoadedModel, target: LlamaBackend) -> None:
        head = loaded.drafter
        assert head
        self._target, self._target_context, self._context = target, loaded.context, head.context
        self._shares_cache = shares_cache(read_header(head.options.files))
        self._memory: Any = llama_cpp.llama_get_memory(head.context)
        self._width: int = llama_cpp.llama_model_n_embd_out(loaded.model)
        self._vocabulary: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(head.model))
        self._max_batch: int = llama_cpp.llama_n_ubatch(head.context)
        self._batch = Batch(self._max_batch)
        self._rows: list[int] = []
        self._histories = [_History() for _ in range(target.slots)]
        # Qwen's gives a state for every token. Gemma's gives one only with logits, and aborts if asked for more.
        llama_cpp.llama_set_embeddings_nextn(head.context, True, self._shares_cache)
        self._measure()

    def set_in_use(self, in_use: bool) -> None:
        if in_use != bool(self._target.on_step):
            self._target.on_step = self._note_states if in_use else None
            llama_cpp.llama_set_embeddings_nextn(self._target_context, in_use, self._shares_cache or not in_use)
            self._histories = [_History() for _ in self._histories]

    def backlog(self, sequence: Sequence) -> int:
        history = self._histories[sequence.slot.index]
        return 0 if self._shares_cache else len(history.ids) - history.read

    def _note_states(self, spans: list[Span]) -> None:
        end = 0
        for span in spans:
            end += len(span.tokens)
            if span.picture or not (count := span.rows if self._shares_cache else len(span.tokens)):
                continue
            states = np.stack([self._state(self._target_context, row) for row in range(end - count, end)])
            self._histories[span.slot].write(span.start + len(span.tokens) - count, span.tokens[-count:], states)

    def _catch_up(self, sequence: Sequence) -> bool:
        slot, history = sequence.slot.index, self._histories[sequence.slot.index]
        length = history.length_before_last(sequence)
        if self._shares_cache or not length:
            history.read = length
            return length > 0 and sequence.unread == 1
        first = history.read = max(1, min(history.read, length))
        llama_cpp.llama_memory_seq_rm(self._memory, slot, history.start + first if first > 1 else 0, -1)
        if length - first >= SHORT_BACKLOG:
            end = min(length, first + self._max_batch)
            if self._read(
                [Span(slot, history.start + first, history.ids[first:end], 0)], history.states[first - 1 : end - 1]
            ):
                history.read = end
        return length - history.read < SHORT_BACKLOG

    def _step(self, guesses: Guesses) -> bool:
        spans, states = [], []
        for row, (sequence, guess) in enumerate(guesses.items()):
            history = self._histories[sequence.slot.index]
            first, length = history.read, history.length_before_last(sequence)
            if guess:
                start, ids = length + (not self._shares_cache) * len(guess), guess[-1:]
                states.append(self._state(self._context, self._rows[row]))
            else:
                start, ids = first, history.ids[first:length] + sequence.tokens.ids[-1:]
                states += history.states[first - 1 : length]
            spans.append(Span(sequence.slot.index, history.start + start, ids, 1))
            history.read = length
        return self._read(spans, states)

    def _logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits_ith(self._context, self._rows[row]), (self._vocabulary,)
        )

    def _state(self, context: Any, row: int) -> np.ndarray:
        pointer: Any = llama_cpp.llama_get_embeddings_nextn_ith(context, row)
        return np.frombuffer(ctypes.string_at(pointer, 4 * self._width), np.float32)

    def _read(self, spans: list[Span], states: list[np.ndarray]) -> bool:
        self._rows, joined = self._batch.fill(spans), np.stack(states)
        batch: Any = self._batch.struct
        batch.embd = joined.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama_cpp.llama_set_n_threads(self._context, self._target.threads, self._target.threads)
        if failed := llama_cpp.llama_decode(self._context, batch):
            self._forget()  # its cache is full, most likely of conversations that have ended
        return not failed

    def _read_blanks(self, size: int) -> None:
        self._read([Span(0, 0, [0] * size, 1)], [np.zeros(self._width, np.float32)] * size)
        llama_cpp.llama_synchronize(self._context)
        self._forget()

    def _forget(self) -> None:
        if not self._shares_cache:
            llama_cpp.llama_memory_clear(self._memory, False)
        self._histories = [_History() for _ in self._histories]
