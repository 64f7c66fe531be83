"""Snapshots that outlive the process, in files that only their owner can read.

A file is: magic, version, the three counts, tokens, checkpoint lengths and sizes, states, then a CRC-32 of it all.
Version 2, which only a conversation with pictures needs, has their count and their spans after the tokens.
Its name starts with a digest of everything that a state depends on, so another model's files are never opened.
"""

import hashlib
import os
import struct
import time
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import BinaryIO

from llamaserve.core.files import atomic_write
from llamaserve.engine.backend import State
from llamaserve.engine.snapshots import Snapshot, Stored
from llamaserve.engine.tokens import Media, Tokens

VERSION, _TEXT_VERSION = 2, 1
_MAGIC = b"LSKV"
_HEADER = struct.Struct("<4sIQQQ")  # magic, version, tokens, checkpoints, state bytes
_CHECKPOINT = struct.Struct("<QQ")  # length, bytes
_COUNT = struct.Struct("<Q")
_MEDIA = struct.Struct("<QQQ32s")  # start, length, positions, key
_CRC = struct.Struct("<I")
_BACKLOG = 1  # snapshots that wait behind the one being written; more would hold memory without bound
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True, eq=False)
class _SnapshotFile:
    path: Path
    tokens: Tokens
    checkpoints: dict[int, int]  # bytes, by length
    state_size: int


class DiskStore:
    def __init__(self, folder: Path, capacity: int, key: str) -> None:
        self.capacity = capacity
        self._folder = folder
        self._prefix = _prefix(key)
        self._backlog: Queue[Snapshot | None] = Queue(_BACKLOG)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._trim()
        # Only the writer replaces this list, and always whole, so readers need no lock.
        self._entries = [entry for path in folder.glob(f"{self._prefix}-*.kv") if (entry := _read_entry(path))]
        self._writer = Thread(target=self._write_all, daemon=True)  # an executor would hide its faults
        self._writer.start()

    def entries(self) -> Iterable[Stored]:
        return [entry for entry in self._entries if entry.path.exists()]

    def load(self, entry: Stored) -> Snapshot | None:
        assert isinstance(entry, _SnapshotFile)
        try:
            snapshot = _read_snapshot(entry)
            os.utime(entry.path)
        except (OSError, ValueError):
            _discard(entry.path)
            return None
        return snapshot

    def put(self, snapshot: Snapshot) -> None:
        self._backlog.put(snapshot)

    def close(self) -> None:
        self._backlog.put(None)
        self._writer.join()

    def _write_all(self) -> None:
        while snapshot := self._backlog.get():
            self._write(snapshot)
            del snapshot  # it is large, and the next may be long in coming

    def _write(self, snapshot: Snapshot) -> None:
        name = hashlib.sha256(_packed(snapshot.tokens)).hexdigest()[:24]
        path = self._folder / f"{self._prefix}-{name}.kv"
        with suppress(OSError):  # a full disk costs this snapshot and nothing else
            with atomic_write(path, 0o600) as file:
                file.writelines([*_pieces(snapshot), _checksum(snapshot)])
            for entry in self._entries:
                if entry.path != path and snapshot.tokens.starts_with(entry.tokens):
                    _discard(entry.path)
            self._trim()
            sizes = {length: len(state) for length, state in snapshot.checkpoints.items()}
            kept = [entry for entry in self._entries if entry.path != path and entry.path.exists()]
            self._entries = [*kept, _SnapshotFile(path, snapshot.tokens, sizes, len(snapshot.state))]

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
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self.capacity:
                _discard(path)


def rekey(folder: Path, old_key: str, new_key: str, since: float) -> None:
    """Files a model's snapshots under another key, if they were used after `since`."""
    for path in folder.glob(f"{_prefix(old_key)}-*.kv"):
        with suppress(OSError):
            if path.stat().st_mtime >= since:
                path.replace(path.with_name(f"{_prefix(new_key)}-{path.name.partition('-')[2]}"))


def _prefix(key: str) -> str:
    return hashlib.sha256(f"{_TEXT_VERSION} {key}".encode(errors="replace")).hexdigest()[:24]


def _pieces(snapshot: Snapshot) -> Iterator[State]:
    version = VERSION if snapshot.tokens.media else _TEXT_VERSION
    yield _HEADER.pack(_MAGIC, version, len(snapshot.tokens), len(snapshot.checkpoints), len(snapshot.state))
    yield _packed(snapshot.tokens)
    yield from (_CHECKPOINT.pack(length, len(state)) for length, state in snapshot.checkpoints.items())
    yield snapshot.state
    yield from snapshot.checkpoints.values()


def _packed(tokens: Tokens) -> bytes:
    spans = [_MEDIA.pack(media.start, media.length, media.positions, media.key) for media in tokens.media]
    return b"".join([array("i", tokens.ids).tobytes(), _COUNT.pack(len(spans)) if spans else b"", *spans])


def _checksum(snapshot: Snapshot) -> bytes:
    return _CRC.pack(reduce(lambda total, piece: zlib.crc32(piece, total), _pieces(snapshot), 0))


def _read_entry(path: Path) -> _SnapshotFile | None:
    try:
        with path.open("rb") as file:
            return _read_index(path, file)
    except (OSError, ValueError, struct.error):
        _discard(path)
        return None


def _read_index(path: Path, file: BinaryIO) -> _SnapshotFile:
    magic, version, token_count, checkpoint_count, state_size = _HEADER.unpack(file.read(_HEADER.size))
    size = path.stat().st_size
    if magic != _MAGIC or version not in (_TEXT_VERSION, VERSION) or max(token_count, checkpoint_count) > size:
        raise ValueError("not a snapshot of this version")
    tokens = Tokens(array("i", file.read(4 * token_count)).tolist())
    if version == VERSION:
        spans = file.read(min(size, _MEDIA.size * _COUNT.unpack(file.read(_COUNT.size))[0]))
        tokens.media = tuple(Media(*span) for span in _MEDIA.iter_unpack(spans))
    checkpoints = dict(_CHECKPOINT.iter_unpack(file.read(_CHECKPOINT.size * checkpoint_count)))
    return _SnapshotFile(path, tokens, checkpoints, state_size)


def _read_snapshot(entry: _SnapshotFile) -> Snapshot:
    data = memoryview(entry.path.read_bytes())
    end = len(data) - _CRC.size
    checkpoints: dict[int, State] = {}
    for length, size in reversed(entry.checkpoints.items()):
        checkpoints[length], end = data[end - size : end], end - size
    snapshot = Snapshot(entry.tokens, data[end - entry.state_size : end], dict(reversed(checkpoints.items())))
    # Summing what will be used, not what was read, also catches a file replaced since it was indexed.
    if data[-_CRC.size :] != _checksum(snapshot):
        raise ValueError("cut or corrupt")
    return snapshot


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
