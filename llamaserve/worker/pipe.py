"""A child's end of the pipe to the front."""

import os
import pickle
import signal
import threading
from typing import Any, NoReturn

from llamaserve.core.wire import HEADER, frame


class Pipe:
    """Takes over standard input and output, so that nothing a library prints can corrupt a frame."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        self._sending = threading.Lock()
        os.dup2(2, 1)
        # Ctrl-C reaches the whole process group, but only the front decides when a child ends.
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def receive(self) -> Any:
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def send(self, message: object) -> None:
        data = frame(message)
        with self._sending:
            try:
                self._output.write(data)
                self._output.flush()
            except OSError:
                leave()

    def _read(self, size: int) -> bytes:
        data = self._input.read(size)
        if len(data) < size:
            leave()
        return data


def leave() -> NoReturn:
    """Exits from any thread, even while another is inside the engine."""
    os._exit(0)
