"""The scheduler's `Backend`, on a llama.cpp context."""

import ctypes
import logging
import time
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.model.plan import LoadOptions, padded
from llamaserve.llama.adapters import Adapters
from llamaserve.llama.batch import Batch
from llamaserve.llama.loading.header import read_header
from llamaserve.llama.loading.model import LoadedModel, max_outputs
from llamaserve.scheduler.backend import MediaRows, Span, State
from llamaserve.scheduler.thread_counts import ThreadCounts
from llamaserve.scheduler.tokens import AdapterSet

logger = logging.getLogger(__name__)

_NO_FREE_CELLS = 1  # a status of llama_decode
_WHOLE, _PARTIAL, _ON_DEVICE = 0, 1, 2  # llama_state_seq_flags


class LlamaBackend:
    """See `Backend` for what its methods do. All of them belong on the thread that runs the steps."""

    def __init__(self, loaded: LoadedModel, undo_on_device: bool = False) -> None:
        self._context = loaded.context
        self._memory: Any = llama_cpp.llama_get_memory(loaded.context)
        self._sliding_window: int = llama_cpp.llama_model_n_swa(loaded.model)
        self._logit_indices: list[int] = []  # in the last batch, of each row of logits
        self._undo_flags = _PARTIAL | _ON_DEVICE if undo_on_device else _PARTIAL
        self._undo_states: dict[int, np.ndarray] = {}  # by slot. Each is reused, since new memory is slow to touch.
        self._thread_counts: ThreadCounts | None = None
        self.adapters = Adapters(loaded)
        self.n_vocab: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(loaded.model))
        self.threads = loaded.threads
        self.context = loaded.options.context
        self.slots = loaded.options.parallel
        # A step is one ubatch, since between two a sliding window may overwrite what a rejected draft needs.
        self.max_batch: int = min(llama_cpp.llama_n_ubatch(loaded.context), self.context)
        self.max_logits = max_outputs(self.slots)
        self._batch = Batch(max(self.max_batch, 2))
        self.max_rollback = self.max_batch if self._can_remove_a_token() else 0
        self.has_full_attention = self.max_rollback > 0 and not self._sliding_window

    def decode(self, spans: list[Span]) -> float | None:
        self._logit_indices = self._batch.fill(spans)
        size = self._batch.struct.n_tokens
        start = time.perf_counter()
        if self._thread_counts:
            self.set_threads(self._thread_counts.choose(size, start))
        if spans[0].picture:
            status = self._decode_picture(spans[0].picture, spans[0])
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
        if self._thread_counts:
            self._thread_counts.record(size, spans[0].start, self.threads, end - start, end)
        return end - start

    def use_adapters(self, adapters: AdapterSet) -> None:
        self.adapters.use(adapters)

    def start_thread_trials(self) -> None:
        """Lets `ThreadCounts` choose the threads of each later step, up to the present number."""
        self._thread_counts = ThreadCounts(self.threads)

    def set_threads(self, threads: int) -> None:
        if threads != self.threads:
            logger.debug("Steps now use %d threads, not %d.", threads, self.threads)
            self.threads = threads
            llama_cpp.llama_set_n_threads(self._context, threads, threads)

    def logits(self, row: int) -> np.ndarray:
        """Returns a writable view of a row of the last step's logits, which is valid until the next step."""
        pointer = llama_cpp.llama_get_logits_ith(self._context, self._logit_indices[row])
        return np.ctypeslib.as_array(pointer, (self.n_vocab,))

    def sample(self, chain: Any, row: int) -> int:
        """Samples a row of the last step's logits with a sampler chain, which also accepts the token."""
        return int(llama_cpp.llama_sampler_sample(chain, self._context, self._logit_indices[row]))

    def can_truncate(self, slot: int, length: int) -> bool:
        if not self._sliding_window or not self.max_rollback:
            return self.max_rollback > 0
        # The engine reports success even when the window before `length` has been overwritten.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._memory, slot)
        return 0 <= oldest <= max(0, length - self._sliding_window + 1)

    def truncate(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise RuntimeError(f"the engine refused to cut slot {slot} to {length} tokens")

    def share(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def save_before_drafts(self, slot: int) -> float:
        start = time.perf_counter()
        size = llama_cpp.llama_state_seq_get_size_ext(self._context, slot, self._undo_flags)
        if len(self._undo_states.get(slot, ())) != size:
            self._undo_states[slot] = np.empty(size, np.uint8)
        if not self._get_state(slot, self._undo_states[slot], self._undo_flags):
            raise DoesNotFit("The engine has no room to save a state. Write `speculation: off`, or lower `context`.")
        return time.perf_counter() - start

    def undo_step(self, slot: int, length: int) -> None:
        if length and not self._set_state(slot, self._undo_states[slot], self._undo_flags):
            raise RuntimeError(f"the engine refused the state that it had just saved for slot {slot}")
        self.truncate(slot, length)

    def state_size(self, slot: int, *, partial: bool = False) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._context, slot, _PARTIAL if partial else _WHOLE))

    def save(self, slot: int, *, partial: bool = False) -> State:
        buffer = np.empty(self.state_size(slot, partial=partial), np.uint8)  # bytearray would zero it first
        return buffer.data[: self._get_state(slot, buffer, _PARTIAL if partial else _WHOLE)]

    def restore(self, slot: int, state: State, *, partial: bool = False) -> bool:
        restored = self._set_state(slot, np.frombuffer(state, np.uint8), _PARTIAL if partial else _WHOLE)
        if not restored:
            self.truncate(slot, 0)
        return restored

    def _get_state(self, slot: int, buffer: np.ndarray, flags: int) -> int:
        """Copies a slot's state into the buffer, and returns the bytes written."""
        data: Any = buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return int(llama_cpp.llama_state_seq_get_data_ext(self._context, data, len(buffer), slot, flags))

    def _set_state(self, slot: int, buffer: np.ndarray, flags: int) -> bool:
        data: Any = buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return bool(llama_cpp.llama_state_seq_set_data_ext(self._context, data, len(buffer), slot, flags))

    def _decode_picture(self, picture: MediaRows, span: Span) -> int:
        """Runs the filled batch with a picture's embeddings and positions, and returns the engine's status."""
        rows = slice(picture.first, picture.first + len(span.tokens))
        embeddings, positions = picture.encoded.embeddings[rows], picture.encoded.positions(span.start, rows)
        batch = self._batch.with_embeddings(embeddings, positions=positions)
        llama_cpp.llama_set_causal_attn(self._context, picture.media.is_causal)
        status: int = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_set_causal_attn(self._context, True)
        return status

    def _can_remove_a_token(self) -> bool:
        """Decodes two tokens and tries to remove the second, which a recurrent model refuses."""
        self.decode([Span(0, 0, [0, 0], 0)])
        removed = llama_cpp.llama_memory_seq_rm(self._memory, 0, 1, -1)
        self.truncate(0, 0)
        return bool(removed)


def state_key(options: LoadOptions) -> str:
    """Returns a text that names all that a saved state depends on, so that none is restored where it would be wrong.

    It leaves out what `auto` may plan differently next time, such as the context and the devices. They change how a
    state is rounded at most. A device may also lay V out in another way, but the engine refuses such a state.
    """
    header = read_header(options.files)
    original_context = header.get(".rope.scaling.original_context_length", int) or 0
    has_long_factors = "rope_factors_long.weight" in header.tensors and padded(options.context) > original_context
    weights = [path.resolve() for path in options.files.weights]
    engine = llama_cpp.__version__, llama_cpp.llama_print_system_info()
    return repr((weights, options.files.versions, engine, options.kv_cache, options.rope, has_long_factors))
