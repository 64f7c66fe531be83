"""Looks at standard input without reading it, since a shell loop around the command may want it next."""

import os
import stat
import sys
from contextlib import suppress


def has_unread_input() -> bool:
    with suppress(OSError, ValueError):  # a device, or closed
        status = os.fstat(descriptor := sys.stdin.fileno())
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
