"""Runs a function in a short-lived process, which may load the engine, use much memory or abort."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from io import BufferedReader
from typing import Any, cast

from llamaserve.core.errors import LlamaserveError, WorkerDied
from llamaserve.core.wire import Answer, Progress, frame, read_messages

LAST_LINES = 8


def child_command(module: str) -> list[str]:
    # -P keeps the current folder, which may hold anything, off the child's import path.
    return [sys.executable, "-P", "-m", module]


def run_in_child(
    target: str, *arguments: object, on_progress: Callable[[float], None] | None = None, timeout: float | None = None
) -> Any:
    """Calls `target`, written "module:function", and returns its result or raises its error."""
    command = child_command("llamaserve.worker.task")
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as child,
    ):
        assert child.stdin and child.stdout
        deadline = threading.Timer(timeout or threading.TIMEOUT_MAX, child.kill)
        deadline.daemon = True
        deadline.start()
        try:
            child.stdin.write(frame((target, arguments, on_progress is not None)))
            child.stdin.flush()
            for message in read_messages(cast(BufferedReader, child.stdout)):
                match message:
                    case Progress(fraction) if on_progress:
                        on_progress(fraction)
                    case Answer(value=LlamaserveError() as error):
                        raise error
                    case Answer(value=value):
                        return value
            timed_out = child.wait() != 0 and not deadline.is_alive()
        finally:
            deadline.cancel()
            child.kill()
        log.seek(0)
        last_lines = "\n".join(log.read().decode(errors="replace").splitlines()[-LAST_LINES:])
    what = f"gave no answer in {timeout:g} s" if timeout and timed_out else f"died with status {child.returncode}"
    raise WorkerDied(f"The engine {what}. Its last lines:\n{last_lines}")
