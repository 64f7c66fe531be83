"""Tells commands from messages in typed text, and handles triple quotes."""

import re
from pathlib import Path

from llamaserve.cli.chat.attachments import split_at_pictures

QUOTES = '"""'
_COMMAND = re.compile(r"\s*(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)  # not /a/path, // or /*
_OPENING = re.compile(rf"(?:/set\s+system\s+)?{QUOTES}")


def split_command(text: str) -> tuple[str, str] | None:
    """Returns the slash command and its argument, or None for a message or a picture's path."""
    found = _COMMAND.fullmatch(text)
    if not found or any(isinstance(each, Path) for each in split_at_pictures(found[1])):
        return None
    return found[1].lower(), (found[2] or "").strip()


def has_open_quotes(text: str) -> bool:
    opening = _OPENING.match(text)
    return opening is not None and not text.endswith(QUOTES, opening.end())


def strip_triple_quotes(text: str) -> str:
    return text[3:-3].strip("\n") if text.startswith(QUOTES) and not has_open_quotes(text) else text
