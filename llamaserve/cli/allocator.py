"""Keeps the server small after a huge body. It changes the whole process, so only `serve` may ask for it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_BIG = 2**20  # above asyncio's read buffer, so that a stream's reads cost no extra system calls


def return_big_blocks() -> None:
    """glibc raises both thresholds to suit the biggest block yet freed, and then keeps that much for each thread."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _BIG)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _BIG)
