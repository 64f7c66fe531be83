"""Takes over the engine's log. Warnings and errors go to stderr, and a caller may listen to all of it."""

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import llama_cpp

from llamaserve.core.text import one_line

# The bindings' own logger has other numbers, and so hides errors.
_INFO, _WARNING, _ERROR, _CONTINUED = 2, 3, 4, 5
_LONGEST_REASON = 300


@dataclass(eq=False)
class Transcript:
    """What the engine wrote while someone listened."""

    messages: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def find(self, pattern: str) -> list[re.Match[str]]:
        """Returns the matches at the start of messages. Elsewhere, the engine may be quoting a file's own text."""
        return list(filter(None, map(re.compile(pattern).match, self.messages)))

    @property
    def reason(self) -> str:
        """The first error, which is the cause of the others, without the name of the function that wrote it."""
        if not self.errors:
            return "the engine gave no reason"
        return one_line(self.errors[0].strip().split(": ", 1)[-1][:_LONGEST_REASON]).rstrip(".")


class _Log:
    def __init__(self) -> None:
        self.listeners: set[Transcript] = set()
        self.level = 0
        self.least_shown = _WARNING
        self.callback = llama_cpp.llama_log_callback(self._write)
        llama_cpp.llama_log_set(self.callback, None)

    def _write(self, level: int, raw: bytes, _: object) -> None:
        if level != _CONTINUED:
            self.level = level
        text = raw.decode(errors="replace")
        for transcript in self.listeners.copy():  # another thread may start or stop listening
            transcript.messages.append(text)
            if level == _ERROR:
                transcript.errors.append(text)
        if self.level >= self.least_shown:
            with suppress(OSError):
                print(text, end="", file=sys.stderr, flush=True)


@functools.cache
def start_engine() -> _Log:
    """Takes over the engine's log and starts its back ends, once a process."""
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # an abort would start a debugger, and bury its own reason
    log = _Log()
    llama_cpp.llama_backend_init()
    return log


def show_info_lines() -> None:
    """Sends the engine's info lines to stderr too, beside its warnings and errors."""
    start_engine().least_shown = _INFO


@contextmanager
def listen() -> Iterator[Transcript]:
    """Collects all that the engine logs, on any thread, until the block ends."""
    listeners = start_engine().listeners
    transcript = Transcript()
    listeners.add(transcript)
    try:
        yield transcript
    finally:
        listeners.remove(transcript)
