"""Finds the paths of pictures in a typed message, as people write them and as terminals paste a dropped file."""

import base64
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamaserve.core.errors import LlamaserveError

_ENDING = re.compile(r"""(?i)\.(?:png|jpe?g|webp|gif|bmp|hei[cf]|avif)\b""")
_START = re.compile(r"""(?<![^\s"'(:])\S""")
_LONGEST_PATH = 1024


def split_at_pictures(text: str, only: list[Path] | None = None) -> list[str | Path]:
    """A path counts only if its file exists, so that one can still talk about files."""
    pieces: list[str | Path] = []
    done = 0
    for ending in _ENDING.finditer(text):
        starts = _START.finditer(text, max(done, ending.end() - _LONGEST_PATH), ending.end())
        found = ((start.start(), path) for start in starts for path in _files(text[start.start() : ending.end()]))
        start, path = next(found, (0, None))
        if path and (only is None or path in only):
            is_quoted = text[start - 1 : start] in ("'", '"') and text[start - 1] == text[ending.end() :][:1]
            pieces += [text[done : start - is_quoted], path]
            done = ending.end() + is_quoted
    return [*pieces, text[done:]]


def as_content(pieces: list[str | Path]) -> list[Any]:
    """In the parts of OpenAI's messages."""
    return [
        _picture_part(piece) if isinstance(piece, Path) else {"type": "text", "text": piece.strip()}
        for piece in pieces
        if str(piece).strip()
    ]


def _files(written: str) -> Iterator[Path]:
    for spelling in (written, re.sub(r"\\(\W)", r"\1", written)):
        # Unlike Path's, these raise nothing for a name that is too long or a user that is unknown.
        if os.path.isfile(path := os.path.expanduser(spelling)):  # noqa: PTH111, PTH113
            yield Path(path)


def _picture_part(path: Path) -> Any:
    try:
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise LlamaserveError(f"{path} can't be read: {error.strerror}.") from None
    return {"type": "image_url", "image_url": {"url": f"data:image/{path.suffix[1:].lower()};base64,{data}"}}
