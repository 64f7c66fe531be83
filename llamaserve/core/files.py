"""The files that make up one model."""

import re
from pathlib import Path

_FIRST_PART = re.compile(r"(.*)-00001-of-(?!00000)(\d{5})\.gguf")


def parts_of(path: Path) -> list[Path]:
    """Every part of a split GGUF, given its first. Any other file is its own only part."""
    if not (split := _FIRST_PART.fullmatch(path.name)):
        return [path]
    stem, count = split.groups()
    return [path.with_name(f"{stem}-{part:05}-of-{count}.gguf") for part in range(1, int(count) + 1)]
