"""Runs a function in a short-lived process, which may load the engine, use much memory or abort."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from io import BufferedReader
from queue import Empty, SimpleQueue
from typing import Any, cast

from llamaserve.core.errors import LlamaserveError, TimedOut
from llamaserve.core.threads import in_daemon_thread
from llamaserve.core.wire import Answer, Progress, frame, read_messages
from llamaserve.registry.activity import Activity
from llamaserve.registry.exits import explain_exit, starting

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C can't interrupt a read or a wait
_SECONDS_TO_EXIT = 5
_SUSPENDED_SECONDS = 20
_NAMES = {"quantize": "The conversion", ".llama.": "The engine", ".convert.": "The conversion", ".hub:": "The download"}


def child_command(module: str) -> list[str]:
    # -P keeps the current folder, which may hold anything, off the child's import path.
    return [sys.executable, "-P", "-m", module]


def run_in_child(
    target: str,
    *arguments: object,
    on_progress: Callable[[float], None] | None = None,
    timeout: float = math.inf,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """Calls `target`, written "module:function", and returns its result or raises its error.

    `on_progress` is called several times a second, with or without news, and may raise to stop the child.
    """
    command, pipe = child_command("llamaserve.worker.task"), subprocess.PIPE
    who = next((who for part, who in _NAMES.items() if part in target), "A helper process")
    with ExitStack() as stack:
        with starting(who):
            log = stack.enter_context(tempfile.TemporaryFile())
            child = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment))
        assert child.stdin
        try:
            with suppress(OSError):  # a child that has died already is explained below
                child.stdin.write(frame((target, arguments, on_progress is not None)))
                child.stdin.flush()
            fraction = 0.0
            for message in _messages(child, who, timeout):
                match message:
                    case Progress() | None if on_progress:
                        on_progress(fraction := message.fraction if message else fraction)
                    case Answer(value=LlamaserveError() as error):
                        raise error
                    case Answer(value=value):
                        _let_exit(child)
                        return value
            _let_exit(child)
        finally:
            child.kill()
        log.seek(0)
        raise explain_exit(who, child.wait(), log.read(), holds_model=who == "The engine")


def _messages(child: subprocess.Popen[bytes], who: str, timeout: float) -> Iterator[Progress | Answer | None]:
    """None for each moment without one. The moments are counted, so a machine's sleep uses up no time."""
    arrived: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        for message in read_messages(cast(BufferedReader, child.stdout)):
            arrived.put(message)

    reader, activity = in_daemon_thread(read), Activity(child.pid)
    reader.add_done_callback(arrived.put)
    waited = suspended = 0.0
    while waited < timeout and suspended < _SUSPENDED_SECONDS:
        try:
            message = arrived.get(timeout=_POLL_SECONDS)
        except Empty:
            message, waited = None, waited + _POLL_SECONDS
            suspended = suspended + _POLL_SECONDS if activity.is_suspended() else 0
        if message is reader:
            reader.result()
            return
        yield message
    if waited < timeout:
        raise TimedOut(f"{who} made no progress, since its process was suspended, so it was killed. Try again.")
    raise TimedOut(
        f"{who} timed out: it gave no answer in {timeout:g} s. A slow disk, a very busy machine or a stuck GPU driver "
        "can do this. Try again, and restart the machine if it goes on."
    )


def _let_exit(child: subprocess.Popen[bytes]) -> None:
    """On Windows, its files can't be moved or deleted until it has gone."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_EXIT)
