"""What a GGUF's name and first bytes tell, without the engine."""

import re
import struct
from pathlib import Path

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.files import PART_SUFFIX, parts_of

_PROJECTOR = b"general.architecture" + struct.pack("<IQ", 8, 4) + b"clip"
_HEAD = 4096


def first_part(name: str) -> str:
    """Of a split model, the file that the engine must be given."""
    return PART_SUFFIX.sub(r"-00001-of-\1.gguf", name)


def model_stem(name: str) -> str:
    return Path(PART_SUFFIX.sub(".gguf", name)).stem


def is_projector(path: Path) -> bool:
    """Whether this is the vision or audio half of a model, which can't run alone."""
    try:
        return "mmproj" in path.name.lower() or _PROJECTOR in _head(path)
    except OSError:
        return False


def check_gguf(path: Path) -> None:
    """Raises unless every part of the model is there and starts as a GGUF does."""
    for part in parts_of(path):
        try:
            head = _head(part) if part.is_file() else None
        except OSError as error:
            raise ModelUnavailable(f"{part} can't be read: {error.strerror}.") from None
        if head is None:
            raise ModelUnavailable(f"{part} {_why_absent(part)}")
        if not head.startswith(b"GGUF"):
            raise BadModelFile(f"{part} {_what_else(head)}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _why_absent(path: Path) -> str:
    if path.is_dir():
        return "is a folder. Name a GGUF file in it, or list it under `folders` in the catalog."
    if PART_SUFFIX.search(path.name):
        return "does not exist. A split model needs all of its parts in one folder."
    return "does not exist. Check the path."


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty. Download it again."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull` in its repo, or name the repo with `hf:`."
    if re.search(rb"<!doctype html|<html", head, re.IGNORECASE):
        return "is an HTML page saved under a model's name. Use the page's download link, or name the repo with `hf:`."
    if head[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in the old GGML format, which the engine no longer reads. Download a GGUF of the model."
    if head[8:10] == b'{"':
        return "holds safetensors, not a GGUF. Name its repo with `hf:`, or download a GGUF of the model."
    return "is not a GGUF file. Download it again."
