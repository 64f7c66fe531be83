"""What in typed text is a command, and what is a message."""

import re
from pathlib import Path

from llamaserve.cli.attachments import split_at_pictures

QUOTES = '"""'
_COMMAND = re.compile(r"\s*(/[^\s/*]*)(?:\s+(.*))?", re.DOTALL)  # not /a/path, // or /*
_OPENING = re.compile(rf"(?:/set\s+system\s+)?{QUOTES}")


def split_command(text: str) -> tuple[str, str] | None:
    """The command and the rest, if the text has a command's form."""
    if not (found := _COMMAND.fullmatch(text)) or any(isinstance(each, Path) for each in split_at_pictures(found[1])):
        return None
    return found[1].lower(), (found[2] or "").strip()


def is_open(text: str) -> bool:
    """Whether triple quotes have begun a text that has not ended."""
    opening = _OPENING.match(text)
    return opening is not None and not text.endswith(QUOTES, opening.end())


def unquoted(text: str) -> str:
    return text[3:-3].strip("\n") if text.startswith(QUOTES) and not is_open(text) else text
