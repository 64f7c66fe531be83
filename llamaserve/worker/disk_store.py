"""The prompt cache on disk: snapshots that outlive the process, in files that only their owner can read.

A file's name starts with a digest of everything that a state depends on, so those of another model or of
another version are never opened. They are deleted, oldest first, as the folder outgrows its capacity.
"""

import hashlib
import os
import struct
import time
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from queue import Queue
from threading import Thread

from llamaserve.core.files import atomic_write
from llamaserve.scheduler.caching.snapshots import Snapshot, StoreEntry
from llamaserve.scheduler.tokens import Tokens
from llamaserve.worker.snapshot_files import (
    VERSION,
    SnapshotHead,
    pack_tokens,
    read_head,
    read_snapshot,
    write_snapshot,
)

_BACKLOG = 1  # snapshots that wait behind the one being written; more would hold memory without bound
_ABANDONED_SECONDS = 3600
_NEIGHBOURS = 4  # on each side. The nearest shares the most, but may lack a checkpoint that another has.
_SLACK = 20  # a trim frees 1/20 of the capacity beyond what it must, so that few writes need one

_by_sort_key = itemgetter(0)


@dataclass(frozen=True, eq=False)
class SnapshotFile(SnapshotHead):
    path: Path


class DiskStore:
    """A `SnapshotStore` whose `put` hands the writing to a thread of its own."""

    def __init__(
        self, folder: Path, capacity: int, key: str, on_failure: Callable[[OSError], None] = lambda _: None
    ) -> None:
        self.capacity = capacity
        self._folder = folder
        self._prefix = hashlib.sha256(f"{VERSION} {key}".encode(errors="replace")).hexdigest()[:24]
        self._on_failure = on_failure
        self._backlog: Queue[Snapshot | None] = Queue(_BACKLOG)
        self._bytes_until_trim = 0
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In the order of their tokens. Only the writer replaces this list, and always whole, so readers need no lock.
        self._index: list[tuple[bytes, SnapshotFile]] = []
        self._trim()
        entries = filter(None, map(_read_entry, folder.glob(f"{self._prefix}-*.kv")))
        self._index = sorted(((_sort_key(entry.tokens), entry) for entry in entries), key=_by_sort_key)
        self._writer = Thread(target=self._write_all, daemon=True)  # an executor would hide its faults
        self._writer.start()

    def near(self, tokens: Tokens) -> Iterable[SnapshotFile]:
        """Returns the entries that sort next to `tokens`, among which are those with the longest common prefix."""
        index = self._index
        middle = bisect_left(index, _sort_key(tokens), key=_by_sort_key)
        return [entry for _, entry in index[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS] if entry.path.exists()]

    def load(self, entry: StoreEntry) -> Snapshot | None:
        assert isinstance(entry, SnapshotFile)
        try:
            with entry.path.open("rb") as file:
                snapshot = read_snapshot(file, entry)
        except (OSError, ValueError):
            _discard(entry.path)
            return None
        with suppress(OSError):
            os.utime(entry.path)
        return snapshot

    def put(self, snapshot: Snapshot) -> None:
        self._backlog.put(snapshot)

    def close(self) -> None:
        self._backlog.put(None)
        self._writer.join()

    def _write_all(self) -> None:
        while snapshot := self._backlog.get():
            try:
                self._write(snapshot)
            except OSError as error:  # a full disk costs this snapshot and nothing else
                self._on_failure(error)
            del snapshot  # it is large, and the next may be long in coming

    def _write(self, snapshot: Snapshot) -> None:
        """Writes and indexes a snapshot, and deletes those that are a prefix of it."""
        tokens = snapshot.tokens
        path = self._folder / f"{self._prefix}-{hashlib.sha256(pack_tokens(tokens)).hexdigest()[:24]}.kv"
        with atomic_write(path, 0o600) as file:
            write_snapshot(file, snapshot)
            self._bytes_until_trim -= file.tell()
        replaced = {entry for entry in self.near(tokens) if tokens.starts_with(entry.tokens)}
        for entry in replaced:
            if entry.path != path:
                _discard(entry.path)
        index = [pair for pair in self._index if pair[1] not in replaced] if replaced else self._index.copy()
        if written := _read_entry(path):
            insort(index, (_sort_key(tokens), written), key=_by_sort_key)
        self._index = index
        if self._bytes_until_trim < 0:
            self._trim()

    def _trim(self) -> None:
        """Keeps the newest files of all models within the capacity, and clears what a kill left half written."""
        files = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                status = path.stat()
                if path.suffix == ".kv":
                    files.append((status.st_mtime, status.st_size, path))
                elif path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        files.sort(reverse=True)
        total = sum(size for _, size, _ in files)
        slack = self.capacity // _SLACK
        target = self.capacity - slack if total > self.capacity else self.capacity
        while total > (target if len(files) > 1 else self.capacity):  # the newest does not go just to leave slack
            _, size, path = files.pop()
            _discard(path)
            total -= size
        kept = {path for *_, path in files}
        self._index = [pair for pair in self._index if pair[1].path in kept]
        self._bytes_until_trim = min(self.capacity - total, slack)  # other workers write here too


def _sort_key(tokens: Tokens) -> bytes:
    """Returns bytes that begin alike for conversations that begin alike."""
    pieces, start = [repr(tokens.adapters).encode()], 0
    for media in tokens.media:
        pieces += array("i", tokens.ids[start : media.start + 1]).tobytes(), media.key
        start = media.end
    return b"".join([*pieces, array("i", tokens.ids[start:]).tobytes()])


def _read_entry(path: Path) -> SnapshotFile | None:
    """Returns a file's head, or deletes the file and returns None if that is unreadable."""
    try:
        with path.open("rb") as file:
            return SnapshotFile(**vars(read_head(file)), path=path)
    except (OSError, ValueError, struct.error):
        _discard(path)
        return None


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
