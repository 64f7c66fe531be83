"""Writes a snapshot to a file, and reads it back.

It is stored as: the header, token ids, pictures, adapters, each checkpoint's length and size, the state, the
checkpoints' states, and then a CRC-32 of it all.
"""

import os
import struct
import zlib
from array import array
from dataclasses import dataclass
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
class SnapshotHead:
    """What a file says before a snapshot's states. Thousands are kept in memory, so their ids stay packed."""

    ids: "array[int]"
    media: tuple[Media, ...]
    adapters: AdapterSet
    checkpoints: dict[int, int]  # bytes, by length
    state_size: int
    start: int  # of the states, in the file

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.ids.tolist(), self.media, self.adapters)

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def size(self) -> int:
        return self.state_size + sum(self.checkpoints.values())

    @property
    def end(self) -> int:
        return self.start + self.size + _CRC.size


def write_snapshot(file: BinaryIO, snapshot: Snapshot) -> None:
    file.writelines([*_sections(snapshot), _checksum(snapshot)])


def pack_tokens(tokens: Tokens) -> bytes:
    pictures = [_MEDIA.pack(media.start, media.length, media.positions, media.key) for media in tokens.media]
    adapters = [_ADAPTER.pack(*adapter) for adapter in tokens.adapters]
    return b"".join([array("i", tokens.ids).tobytes(), *pictures, *adapters])


def read_head(file: BinaryIO) -> SnapshotHead:
    """Reads up to the states. Raises ValueError or struct.error unless a whole snapshot of this version comes next."""
    file_size = os.fstat(file.fileno()).st_size
    magic, version, *counts, state_size = _HEADER.unpack(file.read(_HEADER.size))
    if magic != _MAGIC or version != VERSION or max(counts) > file_size:
        raise ValueError("not a snapshot of this version")
    n_tokens, n_media, n_adapters, n_checkpoints = counts
    ids = array("i", file.read(4 * n_tokens))
    media = tuple(Media(*fields) for fields in _MEDIA.iter_unpack(file.read(_MEDIA.size * n_media)))
    adapters = tuple(_ADAPTER.iter_unpack(file.read(_ADAPTER.size * n_adapters)))
    checkpoints = dict(_CHECKPOINT.iter_unpack(file.read(_CHECKPOINT.size * n_checkpoints)))
    head = SnapshotHead(ids, media, adapters, checkpoints, state_size, file.tell())
    if head.end > file_size:
        raise ValueError("cut short")
    return head


def read_snapshot(file: BinaryIO, head: SnapshotHead) -> Snapshot:
    """Reads the states. Raises ValueError for a file that is cut or corrupt."""
    file.seek(head.start)
    state = file.read(head.state_size)
    snapshot = Snapshot(head.tokens, state, {length: file.read(size) for length, size in head.checkpoints.items()})
    # Summing what will be used, not what was read, also catches a file replaced since it was indexed.
    if file.read(_CRC.size) != _checksum(snapshot):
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
