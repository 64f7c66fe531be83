"""The engine's batch."""

import ctypes
from typing import Any

import llama_cpp

from llamaserve.scheduler.backend import Span


class Batch:
    """Filled by slices rather than with a foreign call a token."""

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
        """Returns the places of the tokens that get logits."""
        rows: list[int] = []
        end = 0
        for span in spans:
            count = len(span.tokens)
            start, end = end, end + count
            self._tokens[start:end] = span.tokens
            self._positions[start:end] = range(span.start, span.start + count)
            self._slots[start:end] = [span.slot] * count
            self._has_logits[start:end] = [0] * (count - span.rows) + [1] * span.rows
            rows += range(end - span.rows, end)
        self.struct.n_tokens = end
        return rows
