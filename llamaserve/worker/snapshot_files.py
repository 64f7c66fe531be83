"""Writes and reads a snapshot as a file.

A file is: the header, token ids, pictures, adapters, each checkpoint's length and size, the state, the checkpoints'
states, and then a CRC-32 of it all.
"""

import struct
import zlib
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from llamaserve.scheduler.backend import State
from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import AdapterSet, Media, Tokens

VERSION = 3

_MAGIC = b"LSKV"
_HEADER = struct.Struct("<4sIQQQQQ")  # magic, version, the four counts, state bytes
_MEDIA = struct.Struct("<QQQ32s")  # start, length, positions, key
_ADAPTER = struct.Struct("<32sd")  # digest, scale
_CHECKPOINT = struct.Struct("<QQ")  # length, bytes
_CRC = struct.Struct("<I")


@dataclass(frozen=True, eq=False)
class SnapshotFile:
    """What a file says before its states. Thousands are kept in memory, so their ids stay packed."""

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
    file.writelines([*_sections(snapshot), _checksum(snapshot)])


def pack_tokens(tokens: Tokens) -> bytes:
    pictures = [_MEDIA.pack(media.start, media.length, media.positions, media.key) for media in tokens.media]
    adapters = [_ADAPTER.pack(*adapter) for adapter in tokens.adapters]
    return b"".join([array("i", tokens.ids).tobytes(), *pictures, *adapters])


def read_head(path: Path) -> SnapshotFile:
    """Reads all but the states. Raises ValueError or struct.error for a file that is no snapshot of this version."""
    with path.open("rb") as file:
        magic, version, *counts, state_size = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC or version != VERSION or max(counts) > path.stat().st_size:
            raise ValueError("not a snapshot of this version")
        n_tokens, n_media, n_adapters, n_checkpoints = counts
        ids = array("i", file.read(4 * n_tokens))
        media = tuple(Media(*fields) for fields in _MEDIA.iter_unpack(file.read(_MEDIA.size * n_media)))
        adapters = tuple(_ADAPTER.iter_unpack(file.read(_ADAPTER.size * n_adapters)))
        checkpoints = dict(_CHECKPOINT.iter_unpack(file.read(_CHECKPOINT.size * n_checkpoints)))
    return SnapshotFile(path, ids, media, adapters, checkpoints, state_size)


def read_snapshot(entry: SnapshotFile) -> Snapshot:
    """Reads the states. Raises ValueError for a file that is cut or corrupt."""
    data = memoryview(entry.path.read_bytes())
    start = len(data) - _CRC.size - sum(entry.checkpoints.values())
    snapshot = Snapshot(entry.tokens, data[start - entry.state_size : start], {})
    for length, size in entry.checkpoints.items():
        snapshot.checkpoints[length] = data[start : start + size]
        start += size
    # Summing what will be used, not what was read, also catches a file replaced since it was indexed.
    if data[-_CRC.size :] != _checksum(snapshot):
        raise ValueError("cut or corrupt")
    return snapshot


def _sections(snapshot: Snapshot) -> list[State]:
    """Returns the file's contents before the checksum, in pieces, so that the large states are not copied."""
    tokens, checkpoints = snapshot.tokens, snapshot.checkpoints
    counts = len(tokens), len(tokens.media), len(tokens.adapters), len(checkpoints)
    header = _HEADER.pack(_MAGIC, VERSION, *counts, len(snapshot.state))
    sizes = [_CHECKPOINT.pack(length, len(state)) for length, state in checkpoints.items()]
    return [header, pack_tokens(tokens), *sizes, snapshot.state, *checkpoints.values()]


def _checksum(snapshot: Snapshot) -> bytes:
    crc = 0
    for section in _sections(snapshot):
        crc = zlib.crc32(section, crc)
    return _CRC.pack(crc)
