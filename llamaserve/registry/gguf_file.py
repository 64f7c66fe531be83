"""What a GGUF's name and first bytes tell, without the engine."""

import functools
import io
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from llamaserve.core.errors import BadModelFile, ModelUnavailable, TooManyFiles, is_out_of_files
from llamaserve.core.files import PART_SUFFIX, FileVersion, file_version, parts_of

Kind = Literal["model", "projector", "head", "other"]

HEAD_NAME = re.compile(r"(^|/)mtp(/|[-_.])[^/]*gguf\Z", re.IGNORECASE)
RANK_POOLING = 4  # a reranker's `pooling_type`
TOKEN_COUNT = "GGUF.token_count"  # two keys of our own among the leading metadata
_TENSOR_COUNT = "GGUF.tensor_count"
_FEWEST_TENSORS_A_BLOCK = 6  # chosen by hand; a Llama block has nine
# Control vectors, and drafters that read another model's hidden states.
_NEEDS_A_MODEL = "controlvector", "eagle3", "dflash", "dspark"
_LEADING_BYTES = 2**14  # chosen by hand to hold the metadata that comes before the vocabulary
_STRING, _ARRAY = 8, 9  # GGUF's ids for these two types
_STRUCT_FORMATS = "BbHhIif?  Qqd"  # of the number types, by their ids


def first_part(name: str) -> str:
    """Returns the name of a split model's first part, which the engine must be given. Other names stay as they are."""
    return PART_SUFFIX.sub(r"-00001-of-\1.gguf", name)


def model_stem(name: str) -> str:
    return Path(PART_SUFFIX.sub(".gguf", name)).stem


def kind_of(path: Path) -> Kind:
    """Returns what a GGUF holds. "other" is what else can't answer a request, such as an adapter or an imatrix."""
    metadata = leading_metadata(path)
    architecture = str(metadata.get("general.architecture", ""))
    if architecture == "clip" or "mmproj" in path.name.lower():
        return "projector"
    if metadata.get("general.type") in ("adapter", "imatrix") or architecture in _NEEDS_A_MODEL:
        return "other"
    if architecture.endswith(("-assistant", "_assistant")):
        return "head"
    is_named_as_head = HEAD_NAME.search(f"{path.parent.name}/{path.name}")
    has_head = is_named_as_head or metadata.get(f"{architecture}.nextn_predict_layers")
    return "head" if has_head and _lacks_blocks(path, architecture) else "model"


def _lacks_blocks(path: Path, architecture: str) -> bool:
    """Returns whether the file has too few tensors for its blocks, as an MTP head with its model's metadata has."""
    metadata = leading_metadata(path)
    tensors, blocks = metadata.get(_TENSOR_COUNT, 0), metadata.get(f"{architecture}.block_count", 1)
    if PART_SUFFIX.search(path.name) or not isinstance(tensors, int) or not isinstance(blocks, int):
        return False
    return tensors < _FEWEST_TENSORS_A_BLOCK * blocks


def check_gguf(path: Path) -> None:
    """Raises unless every part of the model is there and starts as a GGUF does."""
    for part in parts_of(path):
        try:
            start = _read_start(part) if part.is_file() else None
        except OSError as error:
            if is_out_of_files(error):
                raise TooManyFiles from None
            raise ModelUnavailable(f"{part} can't be read: {error.strerror}.") from None
        if start is None:
            raise ModelUnavailable(f"{part} {_why_absent(part)}")
        if not start.startswith(b"GGUF"):
            raise BadModelFile(f"{part} {_why_not_gguf(start)}")


def _read_start(path: Path, size: int = 4096) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _why_absent(path: Path) -> str:
    if path.is_dir():
        return "is a folder. Name a GGUF file in it, or list it under `folders` in the catalog."
    if PART_SUFFIX.search(path.name):
        return "does not exist. A split model needs all of its parts in one folder."
    return "does not exist. Check the path."


def _why_not_gguf(start: bytes) -> str:
    if not start:
        return "is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull` in its repo, or name the repo with `hf:`."
    if re.search(rb"<!doctype html|<html", start, re.IGNORECASE):
        return "is an HTML page saved under a model's name. Use the page's download link, or name the repo with `hf:`."
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format, which the engine no longer reads. Download a GGUF of the model."
    if start[8:10] == b'{"':
        return "holds safetensors, not a GGUF. Name its repo with `hf:`, or download a GGUF of the model."
    return "is not a GGUF file. Download it again."


def leading_metadata(path: Path) -> Mapping[str, object]:
    """Returns the metadata that comes before the vocabulary. A damaged file gives as much as can be read."""
    return _leading_metadata(path, file_version(path))


@functools.lru_cache(4096)
def _leading_metadata(path: Path, _: FileVersion | None) -> Mapping[str, object]:
    try:
        return parse_leading_metadata(_read_start(path, _LEADING_BYTES))
    except OSError:
        return {}


def parse_leading_metadata(start: bytes) -> Mapping[str, object]:
    """Returns the metadata before the vocabulary in a GGUF's first bytes, with the counts of tensors and tokens."""

    # The gguf package's reader takes seconds over the vocabulary, and can't be told to stop before it.
    def number(form: str) -> Any:
        return struct.unpack(f"<{form}", stream.read(struct.calcsize(form)))[0]

    def value(kind: int) -> object:
        if kind == _ARRAY:
            kind, length = number("I"), number("Q")
            return [value(kind) for _ in range(length)]
        return stream.read(number("Q")).decode(errors="replace") if kind == _STRING else number(_STRUCT_FORMATS[kind])

    found = {}
    stream = io.BytesIO(start[8:])  # after the magic and the version
    with suppress(struct.error, LookupError, OverflowError, RecursionError):
        found[_TENSOR_COUNT] = number("Q")
        for _key in range(number("Q")):
            key = str(value(_STRING))
            if key == "tokenizer.ggml.tokens":
                found[TOKEN_COUNT] = struct.unpack("<IIQ", stream.read(16))[-1]  # after the types of array and item
                break
            read = value(number("I"))
            if not key.startswith("tokenizer."):
                found[key] = read
    return found
