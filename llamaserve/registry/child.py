"""Runs a function in a short-lived process, which may load the engine, use much memory or abort.

`run_in_child` blocks. Async code calls it, or any function that uses it, through a `ChildLimiter`.
"""

import asyncio
import math
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from io import BufferedReader
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar, cast

from llamaserve.core.errors import LlamaserveError, RanOutOfMemory, ShuttingDown, TimedOut
from llamaserve.core.threads import in_daemon_thread
from llamaserve.core.wire import Answer, Progress, frame, read_messages
from llamaserve.registry.activity import Activity
from llamaserve.registry.exits import explain_exit, starting

Result = TypeVar("Result")
Purpose = Literal["download", "load", "describe", "list", "hub_query", "document"]

# How many children may run at once for each purpose. All were chosen by hand.
_LIMITS: dict[Purpose, int] = {
    "download": 16,  # downloads and conversions, which may take hours
    "load": 8,  # dry loads that a request waits for
    "describe": 4,  # dry loads that describe one model, and questions about the devices
    "list": 2,  # dry loads for the model list, which may ask for hundreds
    "hub_query": 2,
    "document": 1,  # a small file can unpack to gigabytes
}
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C can't interrupt a read or a wait
_SECONDS_TO_EXIT = 5
_SUSPENDED_SECONDS = 20
# What errors call a child, by a part of its target.
_NAMES = {"quantize": "The conversion", ".llama.": "The engine", ".convert.": "The conversion", ".hub:": "The download"}

_thread = threading.local()  # on a ChildLimiter's threads, `stop` is the event that kills the thread's child


class ChildLimiter:
    """Bounds a server's child processes, and kills those that nobody waits for any more.

    Each purpose has slots of its own, so that long downloads or a stuck child can't starve other kinds of work.
    """

    def __init__(self) -> None:
        self._slots = {purpose: asyncio.Semaphore(limit) for purpose, limit in _LIMITS.items()}
        self._running: dict[asyncio.Future[Any], threading.Event] = {}  # each with the event that stops it
        self._closed = False

    async def run(self, purpose: Purpose, work: Callable[[], Result]) -> Result:
        """Waits for a slot, then runs `work` on a thread and returns its result.

        `work` may call `run_in_child`. Cancelling this call kills that child.
        """
        slots, stop = self._slots[purpose], threading.Event()

        def on_thread() -> Result:
            _thread.stop = stop
            return work()

        def release(finished: asyncio.Future[Result]) -> None:
            finished.exception()  # marks an error as seen, in case the caller has left
            del self._running[finished]
            slots.release()

        await slots.acquire()
        if self._closed:
            slots.release()
            raise ShuttingDown
        outcome = asyncio.wrap_future(in_daemon_thread(on_thread))
        self._running[outcome] = stop
        outcome.add_done_callback(release)
        try:
            await asyncio.wait([outcome])  # cancelling this leaves the slot taken until the child has gone
        finally:
            stop.set()
        return outcome.result()

    async def close(self) -> None:
        """Kills every child. Work that waits for a child or a slot gets ShuttingDown."""
        self._closed = True
        for stop in self._running.values():
            stop.set()
        if self._running:
            await asyncio.wait(self._running, timeout=_SECONDS_TO_EXIT)


def child_command(module: str) -> list[str]:
    """Returns the command line that runs a module in a new Python process."""
    # -P keeps the current folder, which may hold anything, off the child's import path.
    return [sys.executable, "-P", "-m", module]


def run_in_child(
    target: str,
    *arguments: object,
    on_progress: Callable[[float], None] | None = None,
    timeout: float = math.inf,
    most_memory: float = math.inf,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """Calls `target`, written "module:function", in a new process, and returns its result or raises its error.

    `on_progress` gets the latest fraction several times a second, changed or not. It may raise to stop the child.
    A child that holds more than `most_memory` bytes is killed.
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
            for message in _poll_messages(child, who, timeout, most_memory):
                match message:
                    case Answer(value=LlamaserveError() as error):
                        raise error
                    case Answer(value=value):
                        _wait_for_exit(child)
                        return value
                    case Progress():
                        fraction = message.fraction
                if on_progress:
                    on_progress(fraction)
            _wait_for_exit(child)
        finally:
            child.kill()
        log.seek(0)
        raise explain_exit(who, child.wait(), log.read(), holds_model=who == "The engine")


def _poll_messages(
    child: subprocess.Popen[bytes], who: str, timeout: float, most_memory: float
) -> Iterator[Progress | Answer | None]:
    """Yields the child's messages until its pipe closes, and None for each poll that finds no message.

    The timeout counts polls instead of reading a clock, so a machine's sleep uses none of it.
    """
    arrived: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        for message in read_messages(cast(BufferedReader, child.stdout)):
            arrived.put(message)

    reader = in_daemon_thread(read)
    reader.add_done_callback(arrived.put)
    activity = Activity(child.pid)
    stop = getattr(_thread, "stop", None)
    waited = suspended = 0.0
    while waited < timeout and suspended < _SUSPENDED_SECONDS:
        if stop and stop.is_set():
            raise ShuttingDown
        try:
            message = arrived.get(timeout=_POLL_SECONDS)
        except Empty:
            message = None
            waited += _POLL_SECONDS
            suspended = suspended + _POLL_SECONDS if activity.is_suspended() else 0
            if activity.resident_bytes() > most_memory:
                raise RanOutOfMemory(f"{who} took more memory than it may have, so it was killed.") from None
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


def _wait_for_exit(child: subprocess.Popen[bytes]) -> None:
    """Gives the child time to exit by itself. On Windows, its files can't be moved or deleted until it has gone."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(_SECONDS_TO_EXIT)
