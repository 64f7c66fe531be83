"""Keeps the responses that a client may come back for, in memory only. The least recently used go first.

Each turn of a conversation repeats the earlier items, the instructions and the tools, so equal texts are stored once.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

# Estimates of Python's own bytes.
_ENTRY_BYTES = 512
_TEXT_BYTES = 128
_POINTER_BYTES = 8


@dataclass(frozen=True)
class StoredResponse:
    fields: tuple[str, ...]  # the members of the response's JSON object, each as `"name":value`
    input: tuple[str, ...]  # the JSON of each item that led to it

    @property
    def json(self) -> str:
        return "{" + ",".join(self.fields) + "}"

    @property
    def texts(self) -> tuple[str, ...]:
        return self.fields + self.input


class ResponseStore:
    def __init__(self, most_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._most_bytes = most_bytes
        self._seconds = seconds
        self._clock = clock
        self._lock = threading.Lock()  # a large reply is stored from a thread
        self._entries: OrderedDict[str, tuple[StoredResponse, float]] = OrderedDict()  # with the time of last use
        self._texts: dict[str, str] = {}  # the one copy of each
        self._uses: Counter[str] = Counter()
        self._bytes = 0

    def put(self, id: str, stored: StoredResponse) -> bool:
        """Stores a response. Returns False for one that is larger than the whole store."""
        if _entry_bytes(stored) + sum(map(_text_bytes, set(stored.texts))) > self._most_bytes:
            return False
        with self._lock:
            self._remove(id)
            shared = StoredResponse(self._share(stored.fields), self._share(stored.input))
            self._entries[id] = shared, self._clock()
            self._bytes += _entry_bytes(shared)
            self._evict()
        return True

    def get(self, id: str) -> StoredResponse | None:
        """Returns a response, and counts this as a use of it."""
        with self._lock:
            self._evict()
            if id not in self._entries:
                return None
            stored, _ = self._entries.pop(id)
            self._entries[id] = stored, self._clock()
            return stored

    def delete(self, id: str) -> bool:
        """Deletes a response. Returns False if there is none by that id."""
        with self._lock:
            self._evict()
            return self._remove(id)

    def _share(self, texts: Iterable[str]) -> tuple[str, ...]:
        """Returns the store's own copy of each text, and counts one more use of it."""
        shared = []
        for text in texts:
            if text not in self._texts:
                self._texts[text] = text
                self._bytes += _text_bytes(text)
            self._uses[text] += 1
            shared.append(self._texts[text])
        return tuple(shared)

    def _remove(self, id: str) -> bool:
        if id not in self._entries:
            return False
        stored, _ = self._entries.pop(id)
        self._bytes -= _entry_bytes(stored)
        for text in stored.texts:
            self._uses[text] -= 1
            if not self._uses[text]:
                del self._uses[text], self._texts[text]
                self._bytes -= _text_bytes(text)
        return True

    def _evict(self) -> None:
        """Removes the responses that are too old, and the least recently used until the rest fit."""
        while self._entries:
            id, (_, last_use) = next(iter(self._entries.items()))
            if self._bytes <= self._most_bytes and self._clock() - last_use < self._seconds:
                return
            self._remove(id)


def _entry_bytes(stored: StoredResponse) -> int:
    return _ENTRY_BYTES + _POINTER_BYTES * len(stored.texts)


def _text_bytes(text: str) -> int:
    return _TEXT_BYTES + len(text)
