"""The one place that builds a `llama_batch`."""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from llamaserve.scheduler.backend import Span


class Batch:
    """A reusable `llama_batch` of up to `capacity` tokens. It is filled by slices, not with a foreign call a token."""

    def __init__(self, capacity: int) -> None:
        self._tokens: Any = (ctypes.c_int32 * capacity)()
        self._positions: Any = (ctypes.c_int32 * capacity)()
        self._slots: Any = (ctypes.c_int32 * capacity)()
        self._has_logits: Any = (ctypes.c_int8 * capacity)()
        slot_counts = (ctypes.c_int32 * capacity)(*[1] * capacity)
        first_slot, width = ctypes.addressof(self._slots), ctypes.sizeof(ctypes.c_int32)
        slot_addresses = (ctypes.c_void_p * capacity)(*range(first_slot, first_slot + width * capacity, width))
        self.struct = llama_cpp.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=slot_counts,
            seq_id=ctypes.cast(slot_addresses, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=self._has_logits,
        )

    def fill(self, spans: list[Span]) -> list[int]:
        """Writes the spans into `struct`, and returns the batch index of each token that gets logits."""
        logit_indices: list[int] = []
        end = 0
        for span in spans:
            count = len(span.tokens)
            start, end = end, end + count
            self._tokens[start:end] = span.tokens
            self._positions[start:end] = range(span.start, span.start + count)
            self._slots[start:end] = [span.slot] * count
            self._has_logits[start:end] = [0] * (count - span.n_logits) + [1] * span.n_logits
            logit_indices += range(end - span.n_logits, end)
        self.struct.n_tokens = end
        return logit_indices

    def with_embeddings(
        self, embeddings: np.ndarray, *, positions: np.ndarray | None = None, keep_tokens: bool = False
    ) -> Any:
        """Returns a copy of `struct` that gives the model a float32 row of `embeddings` in place of each token.

        A picture brings its own `positions`, and an MTP head takes the tokens too.
        """
        batch: Any = llama_cpp.llama_batch.from_buffer_copy(self.struct)
        batch.embd = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if positions is not None:
            batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        if not keep_tokens:
            batch.token = None
        return batch
