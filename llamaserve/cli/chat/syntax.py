"""Finds the commands, triple quotes and pictures' paths in text that is typed, pasted or dropped on a terminal."""

import base64
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamaserve.core.errors import LlamaserveError

QUOTES = '"""'
_ALIASES = {"/?": "/help", "/exit": "/bye", "/quit": "/bye"}
_COMMAND = re.compile(r"\s*(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)  # not /a/path, // or /*
_OPENING = re.compile(rf"(?:/set\s+system\s+)?{QUOTES}")
_EXTENSION = re.compile(r"""(?i)\.(?:png|jpe?g|webp|gif|bmp|hei[cf]|avif)\b""")
_PATH_START = re.compile(r"""(?<![^\s"'(:])\S""")
_LONGEST_PATH = 1024


def split_command(text: str) -> tuple[str, str] | None:
    """Returns the slash command and its argument, or None for a message or a picture's path."""
    found = _COMMAND.fullmatch(text)
    if not found or any(isinstance(each, Path) for each in split_at_pictures(found[1])):
        return None
    command = found[1].lower()
    return _ALIASES.get(command, command), (found[2] or "").strip()


def has_open_quotes(text: str) -> bool:
    opening = _OPENING.match(text)
    return opening is not None and not text.endswith(QUOTES, opening.end())


def strip_triple_quotes(text: str) -> str:
    return text[3:-3].strip("\n") if text.startswith(QUOTES) and not has_open_quotes(text) else text


def split_at_pictures(text: str, only: list[Path] | None = None) -> list[str | Path]:
    """Splits the text into texts and pictures' paths, optionally `only` those listed.

    A path counts only if its file exists, so that one can still talk about files.
    """
    pieces: list[str | Path] = []
    done = 0
    for ending in _EXTENSION.finditer(text):
        starts = _PATH_START.finditer(text, max(done, ending.end() - _LONGEST_PATH), ending.end())
        found = ((each.start(), path) for each in starts for path in existing_files(text[each.start() : ending.end()]))
        start, path = next(found, (0, None))
        if path and (only is None or path in only):
            end = ending.end()
            if text[start - 1 : start] + text[end : end + 1] in ('""', "''"):  # the quotes go with the path
                start, end = start - 1, end + 1
            pieces += [text[done:start], path]
            done = end
    return [*pieces, text[done:]]


def as_content(pieces: list[str | Path]) -> list[Any]:
    """Returns the pieces as the content parts of an OpenAI message."""
    return [
        _picture_part(piece) if isinstance(piece, Path) else {"type": "text", "text": piece.strip()}
        for piece in pieces
        if str(piece).strip()
    ]


def existing_files(written: str) -> Iterator[Path]:
    """Yields the file that the text names, as it is written or without a shell's backslashes."""
    for name in (written, re.sub(r"\\(\W)", r"\1", written)):
        # Unlike Path's, these raise nothing for a name that is too long or a user that is unknown.
        path = os.path.expanduser(name)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            yield Path(path)


def _picture_part(path: Path) -> Any:
    try:
        data = base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise LlamaserveError(f"{path} can't be read: {error.strerror}.") from None
    return {"type": "image_url", "image_url": {"url": f"data:image/{path.suffix[1:].lower()};base64,{data}"}}
