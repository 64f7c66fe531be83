"""Reads a downloaded repo: its JSON files, and its tensors one at a time."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from llamaserve.core.errors import BadModelFile
from llamaserve.registry.convert.refusals import reading, unsupported

Array = NDArray[np.floating[Any]]

_STORED_AS: Mapping[str, str] = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_CHUNK = 2**22  # values widened at a time, so that a large tensor is never in memory as float32


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF, which is not read until it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: type[np.floating[Any]]
    read: Callable[[], Array]


class Checkpoint:
    def __init__(self, folder: Path, stem: str = "model") -> None:
        self.folder = folder
        self._stored: dict[str, LocalTensor] = {}
        for shard in self._shards(stem):
            with reading(shard):
                self._stored |= _index(folder / shard)
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        self.unused = set(self._stored)

    def json(self, name: str, default: Any = None) -> Any:
        """The parsed file. Without a default, the file is required."""
        if default is not None and not (self.folder / name).exists():
            return default
        with reading(name):
            return json.loads((self.folder / name).read_bytes())

    def find(self, *spellings: str) -> str | None:
        return next((name for name in spellings if name in self._stored), None)

    def tensor(self, name: str, source: str, shape: tuple[int, ...], *, exact: bool = False) -> Tensor:
        """Takes `source` under a new name. Matrices become float16 unless `exact`; the engine needs vectors exact."""
        if (stored := self._stored.get(source)) is None:
            raise unsupported(f"its weights lack {source}")
        if stored.shape != shape:
            raise unsupported(f"its {source} has the shape {stored.shape}, where config.json implies {shape}")
        if stored.dtype not in _STORED_AS:
            raise unsupported(f"its {source} is stored as {stored.dtype!r:.20}, not as F32, F16 or BF16")
        if stored.data_range.size != math.prod(shape) * np.dtype(_STORED_AS[stored.dtype]).itemsize:
            raise BadModelFile(f"The model's {source} has the wrong size for its shape. Download it again.")
        self.unused.discard(source)
        dtype = np.float32 if exact or len(shape) == 1 else np.float16
        return Tensor(name, shape, dtype, lambda: _read(source, stored, dtype))

    def _shards(self, stem: str) -> list[str]:
        index = f"{stem}.safetensors.index.json"
        if not (self.folder / index).exists():
            return [f"{stem}.safetensors"]
        with reading(index):
            # Only the last part of each name, so that an index can't point outside the folder.
            return sorted({Path(shard).name for shard in self.json(index)["weight_map"].values()})


def _index(shard: Path) -> dict[str, LocalTensor]:
    tensors = SafetensorsLocal(shard).tensors
    size = shard.stat().st_size
    if not all(0 <= t.data_range.offset <= size - t.data_range.size for t in tensors.values()):
        raise ValueError("the file is cut short")
    return tensors


def _read(name: str, stored: LocalTensor, dtype: type[np.floating[Any]]) -> Array:
    values = stored.mmap_bytes().view(_STORED_AS[stored.dtype])
    result = np.empty(len(values), dtype)
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        if stored.dtype == "BF16":  # the upper half of a float32
            chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
        if not np.abs(chunk).max() <= np.finfo(dtype).max:
            raise unsupported(f"its {name} holds NaN or a value too large for {dtype.__name__}")
        result[start : start + _CHUNK] = chunk
    return result.reshape(stored.shape)
