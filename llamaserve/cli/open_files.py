"""Raises the limit of open files, which on a Mac starts at 256, and logs reaching it. Each connection takes one."""

import asyncio
import logging
import math
import sys
import time
from contextlib import suppress
from typing import Any

from llamaserve.core.errors import TooManyFiles, is_out_of_files

log = logging.getLogger(__name__)

_LIMITS_TO_TRY = 65536, 10240  # macOS refuses more than the second, whatever its hard limit says
_SECONDS_BETWEEN_WARNINGS = 60


def raise_file_limit() -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _LIMITS_TO_TRY:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


class LoopExceptionHandler:
    """Logs one warning a minute at the limit, where asyncio would log a traceback for each waiting connection."""

    def __init__(self) -> None:
        self._logged_at = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not is_out_of_files(context.get("exception")):
            loop.default_exception_handler(context)
        elif time.monotonic() > self._logged_at + _SECONDS_BETWEEN_WARNINGS:
            self._logged_at = time.monotonic()
            log.warning("%s", TooManyFiles().message)
