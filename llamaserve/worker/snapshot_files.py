"""A snapshot as a file.

A file is: magic, version, the three counts, tokens, checkpoint lengths and sizes, states, then a CRC-32 of it all.
Version 2, which only pictures and adapters need, has the count and the list of each after the tokens.
"""

import struct
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

from llamaserve.scheduler.backend import State
from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import AdapterSet, Media, Tokens

VERSION, TEXT_VERSION = 2, 1

_MAGIC = b"LSKV"
_HEADER = struct.Struct("<4sIQQQ")  # magic, version, tokens, checkpoints, state bytes
_CHECKPOINT = struct.Struct("<QQ")  # length, bytes
_COUNT = struct.Struct("<Q")
_MEDIA = struct.Struct("<QQQ32s")  # start, length, positions, key
_ADAPTER = struct.Struct("<32sd")  # digest, scale
_CRC = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class SnapshotFile:
    """What a file's head says. Thousands are kept in memory, so their ids stay packed."""

    path: Path
    ids: "array[int]"
    media: tuple[Media, ...]
    adapters: AdapterSet
    checkpoints: dict[int, int]  # bytes, by length
    state_size: int

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.ids.tolist(), self.media, self.adapters)


def write_snapshot(file: BinaryIO, snapshot: Snapshot) -> None:
    file.writelines([*_pieces(snapshot), _checksum(snapshot)])


def packed(tokens: Tokens) -> bytes:
    spans = [_MEDIA.pack(media.start, media.length, media.positions, media.key) for media in tokens.media]
    adapters = [_ADAPTER.pack(*adapter) for adapter in tokens.adapters]
    lists = [_COUNT.pack(len(spans)), *spans, _COUNT.pack(len(adapters)), *adapters] if spans or adapters else []
    return b"".join([array("i", tokens.ids).tobytes(), *lists])


def read_head(path: Path) -> SnapshotFile:
    """Raises ValueError or struct.error for a file that is none."""

    def read_list(layout: struct.Struct) -> Iterator[tuple[Any, ...]]:
        count = _COUNT.unpack(file.read(_COUNT.size))[0] if version == VERSION else 0
        return layout.iter_unpack(file.read(min(size, layout.size * count)))

    with path.open("rb") as file:
        magic, version, token_count, checkpoint_count, state_size = _HEADER.unpack(file.read(_HEADER.size))
        size = path.stat().st_size
        if magic != _MAGIC or version not in (TEXT_VERSION, VERSION) or max(token_count, checkpoint_count) > size:
            raise ValueError("not a snapshot of this version")
        ids = array("i", file.read(4 * token_count))
        media, adapters = tuple(Media(*span) for span in read_list(_MEDIA)), tuple(read_list(_ADAPTER))
        checkpoints = dict(_CHECKPOINT.iter_unpack(file.read(_CHECKPOINT.size * checkpoint_count)))
    return SnapshotFile(path, ids, media, adapters, checkpoints, state_size)


def read_snapshot(entry: SnapshotFile) -> Snapshot:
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


def _pieces(snapshot: Snapshot) -> Iterator[State]:
    version = VERSION if snapshot.tokens.media or snapshot.tokens.adapters else TEXT_VERSION
    yield _HEADER.pack(_MAGIC, version, len(snapshot.tokens), len(snapshot.checkpoints), len(snapshot.state))
    yield packed(snapshot.tokens)
    yield from (_CHECKPOINT.pack(length, len(state)) for length, state in snapshot.checkpoints.items())
    yield snapshot.state
    yield from snapshot.checkpoints.values()


def _checksum(snapshot: Snapshot) -> bytes:
    return _CRC.pack(reduce(lambda total, piece: zlib.crc32(piece, total), _pieces(snapshot), 0))
