"""Responses that a client may come back for. They are in memory only, and the least recently used go first."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import TTLCache

_OVERHEAD = 512  # bytes an entry


@dataclass(frozen=True)
class StoredResponse:
    response: str  # JSON
    input: str  # the JSON of all items that led to it


class ResponseStore:
    def __init__(self, most_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._entries: TTLCache[str, StoredResponse] = TTLCache(most_bytes, seconds, clock, _size)

    def put(self, id: str, stored: StoredResponse) -> bool:
        """False for one that is larger than the whole store."""
        if fits := _size(stored) <= self._entries.maxsize:
            self._entries[id] = stored
        return fits

    def get(self, id: str) -> StoredResponse | None:
        if stored := self._entries.get(id):
            self._entries[id] = stored  # its age counts from its last use
        return stored

    def delete(self, id: str) -> bool:
        return self._entries.pop(id, None) is not None


def _size(stored: StoredResponse) -> int:
    return _OVERHEAD + len(stored.response) + len(stored.input)
