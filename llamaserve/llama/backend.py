"""The scheduler's `Backend`, on a llama.cpp context."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.core.errors import DoesNotFit
from llamaserve.llama.adapters import Adapters
from llamaserve.llama.batch import Batch
from llamaserve.llama.loading.model import LoadedModel, max_outputs
from llamaserve.scheduler.backend import MediaRows, Span, State
from llamaserve.scheduler.thread_counts import ThreadCounts
from llamaserve.scheduler.tokens import AdapterSet

_NO_FREE_CELLS = 1
_PARTIAL_STATE, _ON_DEVICE = 1, 2


class LlamaBackend:
    def __init__(self, loaded: LoadedModel, undo_on_device: bool = False) -> None:
        self._context = loaded.context
        self._memory: Any = llama_cpp.llama_get_memory(loaded.context)
        self._window: int = llama_cpp.llama_model_n_swa(loaded.model)
        self.width: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded.model))
        self._positions: list[int] = []  # in the last batch, of each row of logits
        self._undo_flags = _PARTIAL_STATE | _ON_DEVICE * undo_on_device
        self._undo: dict[int, np.ndarray] = {}  # by slot. Each is used again, since new memory is slow to touch.
        self.adapters = Adapters(loaded)
        self.threads = loaded.threads
        self.thread_counts: ThreadCounts | None = None  # None keeps `threads` as it is
        self.on_step: Callable[[list[Span]], None] | None = None
        self.context = loaded.options.context
        self.slots = loaded.options.parallel
        # One graph run a step: a sliding window may overwrite between two runs what a rejected draft needs.
        self.max_batch: int = min(llama_cpp.llama_n_ubatch(loaded.context), self.context)
        self.max_rows = max_outputs(self.slots)
        self._batch = Batch(max(self.max_batch, 2))
        self.max_rollback = self.max_batch if self._tries_to_roll_back() else 0
        self.keeps_all = self.max_rollback > 0 and not self._window

    def decode(self, spans: list[Span]) -> float | None:
        self._positions = self._batch.fill(spans)
        start, size = time.perf_counter(), self._batch.struct.n_tokens
        if self.thread_counts:
            self.set_threads(self.thread_counts.choose(size, start))
        if picture := spans[0].picture:
            status = self._decode_picture(picture, spans[0])
        else:
            status = llama_cpp.llama_decode(self._context, self._batch.struct)
        if status == _NO_FREE_CELLS:
            return None
        if status:
            raise DoesNotFit(
                f"The engine failed a step (status {status}), most likely for lack of memory. "
                "Lower `context` or `gpu_layers` in the catalog."
            )
        llama_cpp.llama_synchronize(self._context)  # a GPU returns before it has finished
        end = time.perf_counter()
        if self.thread_counts:
            self.thread_counts.record(size, spans[0].start, self.threads, end - start, end)
        if self.on_step:
            self.on_step(spans)
        return end - start

    def use_adapters(self, adapters: AdapterSet) -> None:
        self.adapters.use(adapters)

    def set_threads(self, threads: int) -> None:
        if threads != self.threads:
            self.threads = threads
            llama_cpp.llama_set_n_threads(self._context, threads, threads)

    def logits(self, row: int) -> np.ndarray:
        """A writable view, good until the next step."""
        pointer = llama_cpp.llama_get_logits_ith(self._context, self._positions[row])
        return np.ctypeslib.as_array(pointer, (self.width,))

    def sample(self, chain: Any, row: int) -> int:
        return int(llama_cpp.llama_sampler_sample(chain, self._context, self._positions[row]))

    def can_truncate(self, slot: int, length: int) -> bool:
        if not self._window or not self.max_rollback:
            return self.max_rollback > 0
        # The engine reports success even when the window before `length` has been overwritten.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, length - self._window + 1)

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"the engine refused to cut slot {slot} to {length} tokens")

    def share(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def save_before_drafts(self, slot: int) -> float:
        start, size = time.perf_counter(), llama_cpp.llama_state_seq_get_size_ext(self._context, slot, self._undo_flags)
        if len(self._undo.get(slot, ())) != size:
            self._undo[slot] = np.empty(size, np.uint8)
        if not llama_cpp.llama_state_seq_get_data_ext(
            self._context, _bytes(self._undo[slot]), size, slot, self._undo_flags
        ):
            raise DoesNotFit("The engine has no room to save a state. Write `speculation: off`, or lower `context`.")
        return time.perf_counter() - start

    def undo_step(self, slot: int, length: int) -> None:
        state, flags = self._undo[slot], self._undo_flags
        if length and not llama_cpp.llama_state_seq_set_data_ext(self._context, _bytes(state), len(state), slot, flags):
            raise RuntimeError(f"the engine refused the state that it had just saved for slot {slot}")
        self.truncate(slot, length)

    def state_size(self, slot: int, *, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, slot, _PARTIAL_STATE * partial))

    def save(self, slot: int, *, partial: bool = False) -> State:
        state = np.empty(self.state_size(slot, partial=partial), np.uint8)  # bytearray would zero it first
        flags = _PARTIAL_STATE * partial
        return state.data[
            : llama_cpp.llama_state_seq_get_data_ext(self._context, _bytes(state), len(state), slot, flags)
        ]

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool:
        data, flags = _bytes(np.frombuffer(state, np.uint8)), _PARTIAL_STATE * partial
        restored = bool(llama_cpp.llama_state_seq_set_data_ext(self._context, data, len(state), slot, flags))
        if not restored:
            self.truncate(slot, 0)
        return restored

    def _decode_picture(self, picture: MediaRows, span: Span) -> int:
        rows = slice(picture.first, picture.first + len(span.tokens))
        embeddings, positions = picture.encoded.embeddings[rows], picture.encoded.positions(span.start, rows)
        batch: Any = llama_cpp.llama_batch.from_buffer_copy(self._batch.struct)
        batch.token, batch.embd = None, embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        llama_cpp.llama_set_causal_attn(self._context, picture.media.is_causal)
        status: int = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_set_causal_attn(self._context, True)
        return status

    def _tries_to_roll_back(self) -> bool:
        self.decode([Span(0, 0, [0, 0], 0)])
        removed = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.truncate(0, 0)
        return bool(removed)


def _bytes(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
