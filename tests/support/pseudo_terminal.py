"""`llamaserve` on a pseudo-terminal, as a person would run it. Not on Windows."""

import os
import re
import select
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

PROMPT_IS_UP = "\x1b[?2004h"  # a terminal is asked to mark pastes
_TAKE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self.process, self._unread = descriptor, process, b""

    def write(self, keys):
        data = keys.encode()
        while data:
            readable, writable, _ = select.select([self._descriptor], [self._descriptor], [], 60)
            assert readable or writable
            if readable:
                self._unread += os.read(self._descriptor, 65536)
            if writable:
                data = data[os.write(self._descriptor, data[:512]) :]

    def read_until(self, text):
        """What was printed before `text`, without escape sequences."""
        deadline = time.monotonic() + 120
        while text.encode() not in self._unread:
            assert time.monotonic() < deadline and self.process.poll() is None, self._unread.decode(errors="replace")
            if select.select([self._descriptor], [], [], 0.1)[0]:
                with suppress(OSError):  # the process has gone
                    self._unread += os.read(self._descriptor, 65536)
        before, _, self._unread = self._unread.partition(text.encode())
        return re.sub(r"\x1b\[[?\d;]*[A-Za-z]|\r", "", before.decode(errors="replace"))

    def enter(self, keys):
        """Types, presses Enter, and returns what is printed until the next prompt."""
        self.write(keys + "\r")
        return self.read_until(PROMPT_IS_UP)


@contextmanager
def at_a_terminal(*arguments):
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", _TAKE_TERMINAL, "-m", "llamaserve", *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, env=os.environ | {"TERM": "xterm", "NO_COLOR": "1"}) as process:
        os.close(theirs)
        try:
            terminal = Terminal(ours, process)
            terminal.read_until(PROMPT_IS_UP)
            yield terminal
        finally:
            process.kill()
            os.close(ours)
