"""A GGUF's metadata and tensor table, read by the engine's own parser."""

import ctypes
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.ollama_blobs import ollama_format_error
from llamaserve.llama import native
from llamaserve.llama.log import listen

Value = TypeVar("Value")

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # GGUF's types, as `struct` format codes
_LONGEST_ARRAY = 4096  # longer ones are vocabularies, which the engine reads for us


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    tensors: dict[str, int]  # bytes by name, over all the parts of a split file
    tensor_types: dict[str, int]  # ggml's numbers
    file_bytes: int

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str) or ""

    def get(self, key: str, kind: type[Value]) -> Value | None:
        """Returns a value if it has the expected type. A key that starts with a dot belongs to the architecture."""
        value = self.metadata.get(self.architecture + key if key.startswith(".") else key)
        return value if isinstance(value, kind) else None


def read_header(files: ModelFiles) -> Header:
    parts = [_read_part(part) for part in files.weights]
    tensors = {name: size for part in parts for name, size in part.tensors.items()}
    types = {name: kind for part in parts for name, kind in part.tensor_types.items()}
    return Header(parts[0].metadata, tensors, types, sum(part.file_bytes for part in parts))


def _read_part(path: Path) -> Header:
    if not path.is_file():
        raise BadModelFile(f"{path} is missing or is not a file. Check the model's path, or download it again.")
    with listen() as log:
        file = native.gguf_open(os.fsencode(path), native.GgufParams(no_alloc=True))
    if not file:
        raise ollama_format_error(path, log.reason) or BadModelFile(
            f"{path} is cut short, corrupt or not a GGUF file ({log.reason}). Download it again."
        )
    try:
        _check_not_truncated(path, file)
        keys = range(native.gguf_key_count(file))
        names = [_decode(native.gguf_tensor_name(file, index)) for index in range(native.gguf_tensor_count(file))]
        return Header(
            {_decode(native.gguf_key(file, key)): _read_value(file, key) for key in keys},
            {name: native.gguf_tensor_size(file, index) for index, name in enumerate(names)},
            {name: native.gguf_tensor_type(file, index) for index, name in enumerate(names)},
            path.stat().st_size,
        )
    finally:
        native.gguf_free(file)


def _check_not_truncated(path: Path, file: int) -> None:
    last = native.gguf_tensor_count(file) - 1
    if last < 0:
        return
    needed = native.gguf_data_offset(file) + native.gguf_tensor_offset(file, last) + native.gguf_tensor_size(file, last)
    size = path.stat().st_size
    if size < needed:
        raise BadModelFile(
            f"{path} is cut short: it has {size:,} of {needed:,} bytes. Let its copy finish, or download it again."
        )


def _read_value(file: int, key: int) -> object:
    """Returns one metadata value, or None for an array that is long or does not hold numbers."""
    kind = native.gguf_value_type(file, key)
    if kind == _STRING:
        return _decode(native.gguf_string(file, key))
    if kind != _ARRAY:
        return _read_numbers(kind, 1, native.gguf_value(file, key))[0]
    kind, length = native.gguf_array_type(file, key), native.gguf_array_length(file, key)
    is_short = kind in _NUMBERS and 0 < length <= _LONGEST_ARRAY
    return _read_numbers(kind, length, native.gguf_array(file, key)) if is_short else None


def _read_numbers(kind: int, count: int, address: int) -> list[Any]:
    layout = struct.Struct(f"={count}{_NUMBERS[kind]}")
    return list(layout.unpack(ctypes.string_at(address, layout.size)))


def _decode(raw: bytes) -> str:
    return raw.decode(errors="replace")
