"""Snapshots that outlive the process, in files that only their owner can read.

A file's name starts with a digest of everything that a state depends on, so another model's are never opened.
"""

import hashlib
import os
import struct
import time
from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from queue import Queue
from threading import Thread

from llamaserve.core.files import atomic_write
from llamaserve.scheduler.caching.snapshots import Snapshot, Stored
from llamaserve.scheduler.tokens import Tokens
from llamaserve.worker.snapshot_files import (
    TEXT_VERSION,
    SnapshotFile,
    packed,
    read_head,
    read_snapshot,
    write_snapshot,
)

_BACKLOG = 1  # snapshots that wait behind the one being written; more would hold memory without bound
_ABANDONED_SECONDS = 3600
_NEIGHBOURS = 4  # on each side. The nearest shares the most, but a model that can't go back may need another.
_SLACK = 20  # a trim frees this share of the capacity beyond what it must, so that few writes need one

_order = itemgetter(0)


class DiskStore:
    def __init__(
        self, folder: Path, capacity: int, key: str, on_failure: Callable[[OSError], None] = lambda _: None
    ) -> None:
        self.capacity = capacity
        self._folder = folder
        self._prefix = _prefix(key)
        self._on_failure = on_failure
        self._backlog: Queue[Snapshot | None] = Queue(_BACKLOG)
        self._room = 0  # bytes that may be written before the next trim
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # In the order of their tokens. Only the writer replaces this list, and always whole, so readers need no lock.
        self._index: list[tuple[bytes, SnapshotFile]] = []
        self._trim()
        entries = filter(None, map(_read_entry, folder.glob(f"{self._prefix}-*.kv")))
        self._index = sorted(((_sort_key(entry.tokens), entry) for entry in entries), key=_order)
        self._writer = Thread(target=self._write_all, daemon=True)  # an executor would hide its faults
        self._writer.start()

    def near(self, tokens: Tokens) -> Iterable[SnapshotFile]:
        index = self._index
        place = bisect_left(index, _sort_key(tokens), key=_order)
        return [entry for _, entry in index[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS] if entry.path.exists()]

    def load(self, entry: Stored) -> Snapshot | None:
        assert isinstance(entry, SnapshotFile)
        try:
            snapshot = read_snapshot(entry)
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
        tokens = snapshot.tokens
        path = self._folder / f"{self._prefix}-{hashlib.sha256(packed(tokens)).hexdigest()[:24]}.kv"
        with atomic_write(path, 0o600) as file:
            write_snapshot(file, snapshot)
            self._room -= file.tell()
        replaced = {entry for entry in self.near(tokens) if tokens.starts_with(entry.tokens)}
        for entry in replaced:
            if entry.path != path:
                _discard(entry.path)
        index = [pair for pair in self._index if pair[1] not in replaced] if replaced else self._index.copy()
        if written := _read_entry(path):
            insort(index, (_sort_key(tokens), written), key=_order)
        self._index = index
        if self._room < 0:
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
        total, slack = sum(size for _, size, _ in files), self.capacity // _SLACK
        must_free = total > self.capacity
        while total > self.capacity - (slack if must_free and len(files) > 1 else 0):
            _, size, path = files.pop()
            _discard(path)
            total -= size
        kept = {path for *_, path in files}
        self._index = [pair for pair in self._index if pair[1].path in kept]
        self._room = min(self.capacity - total, slack)  # other workers write here too


def rekey(folder: Path, old_key: str, new_key: str, since: float) -> None:
    """Files a model's snapshots under another key, if they were used after `since`."""
    for path in folder.glob(f"{_prefix(old_key)}-*.kv"):
        with suppress(OSError):
            if path.stat().st_mtime >= since:
                path.replace(path.with_name(f"{_prefix(new_key)}-{path.name.partition('-')[2]}"))


def _prefix(key: str) -> str:
    return hashlib.sha256(f"{TEXT_VERSION} {key}".encode(errors="replace")).hexdigest()[:24]


def _sort_key(tokens: Tokens) -> bytes:
    """Conversations that begin alike have keys that begin alike."""
    pieces, start = [repr(tokens.adapters).encode()], 0
    for media in tokens.media:
        pieces += array("i", tokens.ids[start : media.start + 1]).tobytes(), media.key
        start = media.end
    return b"".join([*pieces, array("i", tokens.ids[start:]).tobytes()])


def _read_entry(path: Path) -> SnapshotFile | None:
    try:
        return read_head(path)
    except (OSError, ValueError, struct.error):
        _discard(path)
        return None


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
