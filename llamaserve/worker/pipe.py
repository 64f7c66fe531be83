"""A child's end of the pipe to the front."""

import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from llamaserve.core.jobs import Output
from llamaserve.core.wire import frame, read_messages

_SECONDS_BETWEEN = 0.05  # still smooth to a reader


class Pipe:
    """Takes over standard input and output, so that nothing a library prints can corrupt a frame."""

    def __init__(self) -> None:
        self._messages = read_messages(os.fdopen(os.dup(0), "rb"))
        self._output = os.fdopen(os.dup(1), "wb")
        self._sending = threading.Lock()
        os.dup2(2, 1)
        # On Windows, a library that looks at descriptor 0 as it loads would wait for our read of the pipe to end.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if isinstance(sys.stderr, io.TextIOWrapper):
            sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")  # as the front reads it
        sys.excepthook = lambda _kind, error, _trace: _die(error)
        threading.excepthook = lambda failure: _die(failure.exc_value)
        # Ctrl-C reaches the whole process group, but only the front decides when a child ends.
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def receive(self) -> Any:
        """Waits for the next message, and exits the process if the front has closed the pipe."""
        return next(self._messages, None) or exit_process()

    def send(self, message: object) -> None:
        """Sends a message from any thread, and exits the process if the front has gone."""
        data = frame(message)
        with self._sending:
            try:
                self._output.write(data)
                self._output.flush()
            except OSError:
                exit_process()


def exit_process() -> NoReturn:
    """Exits from any thread, even while another is inside the engine."""
    os._exit(0)


def _die(error: BaseException | None) -> NoReturn:
    """Prints an uncaught error for the front to report, and exits. With any thread gone, requests would hang."""
    try:
        traceback.print_exception(error)
        sys.stderr.flush()
    finally:
        os._exit(1)


class OutputBatcher:
    """Sends the outputs of quick steps together, since waking the front costs the engine a core for a moment."""

    def __init__(self, send: Callable[[list[Output]], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send = send
        self._clock = clock
        self._held: list[Output] = []
        self._due = 0.0

    def add(self, outputs: list[Output]) -> None:
        self._held += outputs
        is_urgent = any(output.is_last or output.progress for output in outputs)
        if self._held and (is_urgent or self._clock() >= self._due):
            self._send(self._held)
            # The next reply's first token must not wait, or the rest would seem to take no time.
            has_ended = any(output.is_last for output in outputs)
            self._due = 0 if has_ended else self._clock() + _SECONDS_BETWEEN
            self._held = []
