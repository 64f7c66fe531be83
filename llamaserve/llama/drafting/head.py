"""Drafts with a model's MTP head. From a token and the hidden state before it, that predicts the next of each."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.batch import Batch
from llamaserve.llama.drafting.source import SHORT_BACKLOG, WINDOW, Drafts, Source
from llamaserve.llama.loading.header import read_header
from llamaserve.llama.loading.model import LoadedModel, shares_cache
from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.sequence import Sequence


@dataclass
class _History:
    """The latest tokens that the target model decoded in one slot, each with the hidden state after it."""

    start: int = 0  # a position
    ids: list[int] = field(default_factory=list)
    states: list[np.ndarray] = field(default_factory=list)
    n_past: int = 0  # how many of them the head has decoded, counting the first, which has no state before it

    def write(self, start: int, ids: list[int], states: np.ndarray) -> None:
        """Replaces everything from the position `start` on, and drops the older half once the window is full."""
        n_kept = start - self.start
        if not 0 <= n_kept <= len(self.ids):  # the slot has changed hands, or a picture came between
            self.start, n_kept = start, 0
        self.ids[n_kept:] = ids
        self.states[n_kept:] = states
        self.n_past = min(self.n_past, n_kept)
        if len(self.ids) > WINDOW:
            del self.ids[: WINDOW // 2], self.states[: WINDOW // 2]
            self.start += WINDOW // 2
            self.n_past = 0

    def length_before_last(self, sequence: Sequence) -> int:
        """Returns how many of these come before the sequence's last token, or 0 unless they lead up to it."""
        length = sequence.tokens.position(len(sequence.tokens) - 1) - self.start
        leads_up = 0 < length <= len(self.ids) and self.ids[length - 1 : length] == sequence.tokens.ids[-2:-1]
        return length if leads_up else 0


class MtpHead(Source):
    """Qwen's kind of head has a KV cache of its own. Gemma's shares the model's, and needs only the last state."""

    def __init__(self, loaded: LoadedModel, target: LlamaBackend) -> None:
        head = loaded.drafter
        assert head
        self._target, self._target_context, self._context = target, loaded.context, head.context
        self._shares_cache = shares_cache(read_header(head.options.files))
        self._memory: Any = llama_cpp.llama_get_memory(head.context)
        self._n_embd: int = llama_cpp.llama_model_n_embd_out(loaded.model)
        self._n_vocab: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(head.model))
        self._max_batch: int = llama_cpp.llama_n_ubatch(head.context)
        self._batch = Batch(self._max_batch)
        self._logit_indices: list[int] = []
        self._histories = [_History() for _ in range(target.slots)]
        self._in_use = False
        # Qwen's gives a state for every token. Gemma's gives one only with logits, and aborts if asked for more.
        llama_cpp.llama_set_embeddings_nextn(head.context, True, self._shares_cache)
        self._measure_speed()

    def set_in_use(self, in_use: bool) -> None:
        if in_use != self._in_use:
            self._in_use = in_use
            llama_cpp.llama_set_embeddings_nextn(self._target_context, in_use, self._shares_cache or not in_use)
            self._histories = [_History() for _ in self._histories]

    def observe_step(self, spans: list[Span]) -> None:
        """Copies the hidden states of the target's last step into the histories."""
        if not self._in_use:
            return
        end = 0
        for span in spans:
            end += len(span.tokens)
            count = span.n_logits if self._shares_cache else len(span.tokens)
            if count and not span.picture:
                states = np.stack([self._hidden_state(self._target_context, row) for row in range(end - count, end)])
                self._histories[span.slot].write(span.start + len(span.tokens) - count, span.tokens[-count:], states)

    def backlog(self, sequence: Sequence) -> int:
        history = self._histories[sequence.slot.index]
        return 0 if self._shares_cache else len(history.ids) - history.n_past

    def _catch_up(self, sequence: Sequence) -> bool:
        slot, history = sequence.slot.index, self._histories[sequence.slot.index]
        length = history.length_before_last(sequence)
        if self._shares_cache or not length:
            history.n_past = length
            return length > 0 and sequence.n_pending == 1
        first = history.n_past = max(1, min(history.n_past, length))
        llama_cpp.llama_memory_seq_rm(self._memory, slot, history.start + first if first > 1 else 0, -1)
        if length - first >= SHORT_BACKLOG:
            end = min(length, first + self._max_batch)
            span = Span(slot, history.start + first, history.ids[first:end], 0)
            if self._decode([span], history.states[first - 1 : end - 1]):
                history.n_past = end
        return length - history.n_past < SHORT_BACKLOG

    def _step(self, drafts: Drafts) -> bool:
        spans, states = [], []
        for row, (sequence, draft) in enumerate(drafts.items()):
            history = self._histories[sequence.slot.index]
            length = history.length_before_last(sequence)
            if draft:  # it goes on from its own last token and state
                start = length if self._shares_cache else length + len(draft)
                ids = draft[-1:]
                states.append(self._hidden_state(self._context, self._logit_indices[row]))
            else:
                start = history.n_past
                ids = history.ids[start:length] + sequence.tokens.ids[-1:]
                states += history.states[start - 1 : length]
            spans.append(Span(sequence.slot.index, history.start + start, ids, 1))
            history.n_past = length
        return self._decode(spans, states)

    def _logits(self, row: int) -> np.ndarray:
        pointer = llama_cpp.llama_get_logits_ith(self._context, self._logit_indices[row])
        return np.ctypeslib.as_array(pointer, (self._n_vocab,))

    def _hidden_state(self, context: Any, row: int) -> np.ndarray:
        pointer: Any = llama_cpp.llama_get_embeddings_nextn_ith(context, row)
        return np.frombuffer(ctypes.string_at(pointer, 4 * self._n_embd), np.float32)

    def _decode(self, spans: list[Span], states: list[np.ndarray]) -> bool:
        """Runs the head on tokens and the state before each. If that fails, it clears its cache and returns False."""
        self._logit_indices = self._batch.fill(spans)
        embeddings = np.stack(states)
        llama_cpp.llama_set_n_threads(self._context, self._target.threads, self._target.threads)
        status = llama_cpp.llama_decode(self._context, self._batch.with_embeddings(embeddings, keep_tokens=True))
        if status:
            self._clear()  # its cache is full, most likely of conversations that have ended
        return not status

    def _decode_dummies(self, size: int) -> None:
        self._decode([Span(0, 0, [0] * size, 1)], [np.zeros(self._n_embd, np.float32)] * size)
        llama_cpp.llama_synchronize(self._context)
        self._clear()

    def _clear(self) -> None:
        if not self._shares_cache:
            llama_cpp.llama_memory_clear(self._memory, False)
        self._histories = [_History() for _ in self._histories]
