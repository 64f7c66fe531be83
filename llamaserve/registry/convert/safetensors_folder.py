"""Reads a folder of safetensors: its JSON files, and its tensors one at a time."""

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

_NUMPY_TYPES: Mapping[str, str] = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_CHUNK = 2**22  # values widened at a time, so that a large tensor is never in memory as float32


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF, which is not read until it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: type[np.floating[Any]]
    read: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class SafetensorsFolder:
    def __init__(self, path: Path, stem: str = "model") -> None:
        self.path = path
        self._stored: dict[str, LocalTensor] = {}
        for shard in self._shard_names(stem):
            with reading(shard):
                self._stored |= _read_header(path / shard)
        self.shapes = {name: stored.shape for name, stored in self._stored.items()}
        self.unused = set(self._stored)  # the tensors that `tensor` has not been asked for

    def json(self, name: str, default: Any = None) -> Any:
        """Returns a parsed JSON file of the folder. Without a default, the file is required."""
        if default is not None and not (self.path / name).exists():
            return default
        with reading(name):
            return json.loads((self.path / name).read_bytes())

    def weight_and_bias(self, name: str, source: str, shape: tuple[int, ...], *, exact: bool = False) -> list[Tensor]:
        """Returns a layer's two tensors. Old models call those of a norm gamma and beta."""
        weight = f"{source}.gamma" if f"{source}.gamma" in self.shapes else f"{source}.weight"
        bias = f"{source}.beta" if f"{source}.beta" in self.shapes else f"{source}.bias"
        return [self.tensor(f"{name}.weight", weight, shape, exact=exact), self.tensor(f"{name}.bias", bias, shape[:1])]

    def tensor(self, name: str, source: str, shape: tuple[int, ...], *, exact: bool = False) -> Tensor:
        """Returns `source` under the GGUF's `name`: as float32 if it is a vector or `exact`, else as float16."""
        stored = self._stored.get(source)
        if stored is None:
            raise unsupported(f"its weights lack {source}")
        if stored.shape != shape:
            raise unsupported(f"its {source} has the shape {stored.shape}, where config.json implies {shape}")
        if stored.dtype not in _NUMPY_TYPES:
            raise unsupported(f"its {source} is stored as {stored.dtype!r:.20}, not as F32, F16 or BF16")
        if stored.data_range.size != math.prod(shape) * np.dtype(_NUMPY_TYPES[stored.dtype]).itemsize:
            raise BadModelFile(f"The model's {source} has the wrong size for its shape. Download it again.")
        self.unused.discard(source)
        dtype = np.float32 if exact or len(shape) == 1 else np.float16  # the engine needs vectors as float32
        return Tensor(name, shape, dtype, lambda: _read_values(source, stored, dtype))

    def _shard_names(self, stem: str) -> list[str]:
        index = f"{stem}.safetensors.index.json"
        if not (self.path / index).exists():
            return [f"{stem}.safetensors"]
        with reading(index):
            # Only the last part of each name, so that an index can't point outside the folder.
            return sorted({Path(shard).name for shard in self.json(index)["weight_map"].values()})


def _read_header(shard: Path) -> dict[str, LocalTensor]:
    tensors = SafetensorsLocal(shard).tensors
    size = shard.stat().st_size
    if not all(0 <= t.data_range.offset <= size - t.data_range.size for t in tensors.values()):
        raise ValueError("the file is cut short")
    return tensors


def _read_values(name: str, stored: LocalTensor, dtype: type[np.floating[Any]]) -> Array:
    values = stored.mmap_bytes().view(_NUMPY_TYPES[stored.dtype])
    result = np.empty(len(values), dtype)
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        if stored.dtype == "BF16":  # the upper half of a float32
            chunk = (chunk.astype(np.uint32) << 16).view(np.float32)
        if not np.abs(chunk).max() <= np.finfo(dtype).max:
            raise unsupported(f"its {name} holds NaN or a value too large for {dtype.__name__}")
        result[start : start + _CHUNK] = chunk
    return result.reshape(stored.shape)
