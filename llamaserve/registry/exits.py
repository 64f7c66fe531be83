"""Explains why a process of ours died, from its exit status and its last lines. Each cause has its own fix."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from llamaserve.core.errors import (
    EngineBroken,
    IllegalInstruction,
    ModelUnavailable,
    RanOutOfMemory,
    TooManyFiles,
    WorkerDied,
    is_out_of_files,
)
from llamaserve.core.machine.engine import IMPORT_FAILED, install_command

_LAST_LINES = 8
_ENGINE_FIX = "\nTo get an engine that works on this machine, run: "
_LEAST_WINDOWS_FAULT = 0xC0000000
# These are searched in the status and the lines together. On Windows, ctypes turns a fault into an OSError.
_ILLEGAL_INSTRUCTION = re.compile(r"^signal 4\b|0xc000001d", re.IGNORECASE)
_MISSING_LIBRARY = re.compile(
    r"cannot open shared object|Library not loaded|Could not find module|Shared library with base name|0xc0000135"
    r"|version `\w+_[\d.]+' not found"
)
_OUT_OF_MEMORY = re.compile(
    r"^signal 9\b|0xc0000017|0xc000012d|MemoryError|bad_alloc|out ?of ?(device|host)? ?memory|insufficient memory"
    r"|(failed|unable) to alloc|cannot allocate|ALLOC_FAILED",
    re.IGNORECASE,
)


def explain_exit(who: str, status: int, log: bytes, *, holds_model: bool = True) -> WorkerDied:
    """Returns the error for a process that died. `who` is the subject of its message, and `log` its stderr."""
    how, lines = _describe_status(status), last_lines(log)
    evidence = f"{how}\n{lines}"
    if _ILLEGAL_INSTRUCTION.search(evidence):
        cause = "The engine died of an illegal instruction: it was built for a newer processor than this one."
        return _engine_broken(cause, IllegalInstruction)
    if "No module named 'llama_cpp'" in lines:
        return _engine_broken("No engine is installed.")
    reason = lines.rpartition(f"{IMPORT_FAILED}: ")[2].rstrip(".") or how
    if _MISSING_LIBRARY.search(evidence):
        return _engine_broken(f"A library that the engine needs is missing: {reason}.")
    if IMPORT_FAILED in lines:
        return _engine_broken(f"{IMPORT_FAILED}: {reason}.")
    ending = lines and f" Its last lines:\n{lines}"
    if status == -9 and not holds_model:
        return WorkerDied(f"{who} was killed ({how}), by another program or for lack of memory. Try again.")
    if _OUT_OF_MEMORY.search(evidence):
        cause = "The system kills a process this way when memory runs out" if status == -9 else "It ran out of memory"
        fix = "Close other programs, " + ("or lower `context` or `gpu_layers`" if holds_model else "and try again")
        return RanOutOfMemory(f"{who} died ({how}). {cause}. {fix}.{ending}")
    return WorkerDied(f"{who} died ({how}).{ending}")


def last_lines(log: bytes) -> str:
    return "\n".join(log.decode(errors="replace").strip().splitlines()[-_LAST_LINES:])


def without_engine_fix(message: str) -> str:
    """Returns the message without its advice to run the installer, for the installer's own output."""
    return message.partition(_ENGINE_FIX)[0]


def _engine_broken(cause: str, kind: type[EngineBroken] = EngineBroken) -> EngineBroken:
    return kind(f"{cause}{_ENGINE_FIX}{install_command()}")


def _describe_status(status: int) -> str:
    if status < 0:
        return f"signal {-status}, {signal.strsignal(-status)}"
    return f"exit status {status:#x}" if status >= _LEAST_WINDOWS_FAULT else f"exit status {status}"


@contextmanager
def starting(who: str) -> Iterator[None]:
    """Turns a failure to start a process within the block into an error that names the cause."""
    try:
        yield
    except OSError as error:
        if is_out_of_files(error):
            raise TooManyFiles from None
        cause = error.strerror or error
        raise ModelUnavailable(f"{who} could not be started: {cause}. Close other programs, and try again.") from None
