"""Standard input as text, and whether any is waiting."""

import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.text import choose_encoding

NOT_UNICODE = "is not Unicode text. It may be in an older encoding, such as Windows-1252. Save it as UTF-8."


def input_lines(encoding: str | None = None) -> Iterator[str]:
    """Yields each line as it arrives. A pipe or a file may be Unicode or in `encoding`, with any line ending."""
    stream = cast(io.TextIOWrapper, sys.stdin)
    if not stream.isatty():
        start = cast(io.BufferedReader, stream.buffer).peek(4)
        stream.reconfigure(encoding=choose_encoding(start, encoding), errors="strict", newline=None)
    unnamed = f"{NOT_UNICODE} Or name its encoding with --encoding. A document such as a PDF needs --file."
    refusal = f"The input is not {encoding} text. Name its own encoding." if encoding else f"The input {unnamed}"
    try:
        for line in stream:
            if "\0" in line:  # a binary file, or UTF-16 that nothing marks as such
                raise InvalidRequest(refusal)
            yield line
    except UnicodeError:
        raise InvalidRequest(refusal) from None


def has_unread_input() -> bool:
    """Returns whether input is waiting. It reads none, since a shell loop around the command may want it next."""
    with suppress(OSError, ValueError):  # a device, or closed
        descriptor = sys.stdin.fileno()
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return _bytes_waiting(descriptor) > 0
    return False


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _bytes_waiting(descriptor: int) -> int:
        return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[-2])

else:
    import fcntl
    import termios

    def _bytes_waiting(descriptor: int) -> int:
        return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
