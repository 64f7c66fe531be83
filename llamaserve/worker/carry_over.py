"""The prompt cache that one worker leaves to the next of the same model. `registry/pool/carry_over.py` owns the files.

A file holds a digest of all that a state depends on, and then snapshots, the latest first.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO

from llamaserve.core.machine.ram import free_ram
from llamaserve.core.wire import CarryOver
from llamaserve.scheduler.caching.snapshots import Snapshot, StoreEntry
from llamaserve.scheduler.tokens import Tokens
from llamaserve.worker.snapshot_files import SnapshotHead, read_head, read_snapshot, write_snapshot


class CarryOverStore:
    """A `SnapshotStore` that reads what the last worker left. It takes nothing until `leave`."""

    capacity = 0

    def __init__(self, files: CarryOver, key: str) -> None:
        self._files = files
        self._digest = hashlib.sha256(key.encode(errors="replace")).digest()
        self._heads: list[SnapshotHead] = []
        if files.previous is None:
            return
        # The list ends with an error: at the file's end, or where a kill or a full disk has cut it.
        with suppress(OSError, ValueError, struct.error):
            self._previous = _open(files.previous)
            is_usable = self._previous.read(len(self._digest)) == self._digest
            while is_usable:
                self._heads.append(read_head(self._previous))
                self._previous.seek(self._heads[-1].end)

    def near(self, tokens: Tokens) -> Iterable[SnapshotHead]:
        return self._heads[::-1]

    def load(self, entry: StoreEntry) -> Snapshot | None:
        assert isinstance(entry, SnapshotHead)
        try:
            return read_snapshot(self._previous, entry)
        except (OSError, ValueError):
            self._heads.remove(entry)
            return None

    def put(self, snapshot: Snapshot) -> None:
        """Is never called, since no snapshot fits a capacity of 0."""

    def leave(self, conversations: Iterable[tuple[int, Callable[[], Snapshot | None]]]) -> None:
        """Writes as many conversations as fit, each given as its bytes and a function that copies it out."""
        with suppress(OSError), _open(self._files.next) as file:  # a full disk costs only the rest of them
            for size, copy in conversations:
                fits = file.tell() + size <= self._files.most_bytes and size <= free_ram()
                if fits and (snapshot := copy()):
                    file.write(b"" if file.tell() else self._digest)
                    write_snapshot(file, snapshot)


def _open(name: int | str) -> BinaryIO:
    """Opens a temporary file of the front's, at its start. Windows shares one only among those who would delete it."""
    file = os.fdopen(name if isinstance(name, int) else os.open(name, _WINDOWS_FLAGS), "r+b")
    file.seek(0)
    return file


_WINDOWS_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)
