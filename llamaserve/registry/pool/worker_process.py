"""The front's handle on one worker process. `core.wire` describes the conversation."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self, cast

from llamaserve.core import wire
from llamaserve.core.errors import FileChanging, LlamaserveError, ModelUnavailable, ShuttingDown, TimedOut
from llamaserve.core.files import warn_unwritable
from llamaserve.core.jobs import EncodeJob, Job, Output
from llamaserve.core.text import printable
from llamaserve.registry.activity import Activity
from llamaserve.registry.child import child_command
from llamaserve.registry.exits import explain_exit, last_lines, starting
from llamaserve.registry.pool.watchdog import CHECK_SECONDS, Watchdog

log = logging.getLogger(__name__)

_STDOUT = 1
_STDERR_TAIL_BYTES = 4096
_SECONDS_TO_SAVE = 30  # for its prompt cache, before a worker that was told to stop is killed

# In a group of its own, a worker misses the signals meant for the front, which lets replies finish first.
_OWN_GROUP: dict[str, Any] = {"process_group": 0}
if sys.platform == "win32":
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class WorkerProcess(asyncio.SubprocessProtocol):
    """Sends questions and jobs to one worker, routes what comes back, and kills the worker if it stalls."""

    loaded: wire.Loaded

    def __init__(self, name: str, load: wire.Load, on_progress: Callable[[float], None]) -> None:
        self._name, self._load = name, load
        self._on_progress = on_progress
        self._inboxes: dict[int, asyncio.Queue[object]] = {}  # by question: its answer, then any outputs
        self._stdout = bytearray()
        self._stderr_tail: deque[int] = deque(maxlen=_STDERR_TAIL_BYTES)
        self._stderr_line = b""  # the start of a line that is not yet in the debug log
        self._exit: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopped = False
        self._stalled: TimedOut | None = None

    @classmethod
    async def start(cls, name: str, load: wire.Load, on_progress: Callable[[float], None]) -> Self:
        """Starts a worker, and returns once it has loaded its model."""
        with starting(f"The worker of '{name}'"):
            _, worker = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(name, load, on_progress),
                *child_command("llamaserve.worker"),
                env=_environment(),
                pass_fds=load.resources.carry_over.descriptors if load.resources.carry_over else (),
                **_OWN_GROUP,
            )
        try:
            worker.loaded = await worker.ask(load)
        except BaseException:
            worker._kill()
            await asyncio.shield(worker._exit)
            raise
        return worker

    async def ask(self, question: wire.Question[wire.Result]) -> wire.Result:
        with self._asking(question):
            return cast(wire.Result, await self._receive(question.id))

    async def responds(self) -> bool:
        """Asks the worker an empty question, and returns whether it is still alive afterwards."""
        with contextlib.suppress(ModelUnavailable):
            await self.ask(wire.Detokenize(()))
        return self.alive

    async def run(
        self, job: Job | EncodeJob, on_output: Callable[[Output], None], on_start: Callable[[int], None] | None = None
    ) -> None:
        """Runs a job until every reply has ended. `on_start` gets the prompts' token count. Any error cancels it."""
        with self._asking(wire.Start(job, id=job.id)):
            try:
                tokens = await self._receive(job.id)
                if on_start:
                    on_start(tokens)
                unfinished = job.replies
                while unfinished:
                    output = await self._receive(job.id)
                    on_output(output)
                    if output.is_last:
                        unfinished -= 1
            except BaseException:
                self._send(wire.Cancel(job.id))
                raise

    @property
    def alive(self) -> bool:
        return not self._exit.done()

    def stop(self, carries_over: bool = True) -> None:
        """Tells the worker to save its cache and exit, and kills it if that takes too long."""
        self._stopped = True
        self._send(wire.Shutdown(carries_over))
        deadline = asyncio.get_running_loop().call_later(_SECONDS_TO_SAVE, self._kill)
        self._exit.add_done_callback(lambda _: deadline.cancel())

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._exit.add_done_callback(lambda _: callback())

    async def wait(self) -> None:
        """Returns when the process has gone, or raises WorkerDied if nobody had asked it to go."""
        await asyncio.shield(self._exit)
        if not self._stopped:
            raise self._exit_error()

    def _exit_error(self) -> ModelUnavailable:
        if self._stopped:  # nothing else stops a worker that has requests
            return ShuttingDown()
        if path := self._load.plan.options.files.overwritten():
            return FileChanging(
                f"{path} was overwritten while '{self._name}' was using it, so the reply was ended. Send the request "
                "again. To replace a model in use, write the new file under another name, then rename it."
            )
        if self._stalled:
            return self._stalled
        return explain_exit(
            f"The worker of '{self._name}'", self._process.get_returncode() or 0, bytes(self._stderr_tail)
        )

    @contextlib.contextmanager
    def _asking(self, question: wire.Question[Any]) -> Iterator[None]:
        """Sends a question, and keeps an inbox for what comes back until the block ends."""
        if not self.alive:
            raise self._exit_error()
        self._inboxes[question.id] = asyncio.Queue()
        try:
            self._send(question)
            yield
        finally:
            del self._inboxes[question.id]

    async def _receive(self, id: int) -> Any:
        """Returns the next message for a question, or raises it if it is an error."""
        message = await self._inboxes[id].get()
        if not isinstance(message, LlamaserveError):
            return message
        if message.code == LlamaserveError.code:  # a fault of the worker's own, whose traceback it has printed
            log.error("The worker of '%s' failed:\n%s", self._name, last_lines(bytes(self._stderr_tail)))
        raise message

    def _send(self, message: object) -> None:
        if not self._input.is_closing():
            self._input.write(wire.frame(message))

    def _check_progress(self) -> None:
        if not self._inboxes:
            self._watchdog.reset()
        elif error := self._watchdog.check(is_loaded=self._load.id not in self._inboxes):
            self._stalled = error
            self._kill()
        elif self._watchdog.wants_ping:
            self._send(wire.Ping())
        self._next_check = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check_progress)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._watchdog = Watchdog(self._name, self._load, Activity(self._process.get_pid()))
        self._check_progress()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self._stderr_tail.extend(data)
            if self._load.resources.debug:
                *lines, self._stderr_line = (self._stderr_line + data).split(b"\n")
                for line in lines:
                    log.debug("%s: %s", self._name, printable(line.decode(errors="replace").rstrip()))
            return
        self._stdout += data
        for message in wire.take_messages(self._stdout):
            self._watchdog.record_message(message)
            match message:
                case list(outputs):
                    for output in outputs:
                        self._deliver(output.job, output.error or output)
                case wire.Answer(id, value):
                    self._deliver(id, value)
                case wire.Progress(fraction):
                    self._on_progress(fraction)
                case wire.CacheUnwritable(reason) if self._load.resources.disk_cache:
                    warn_unwritable(self._load.resources.disk_cache.parent, reason)

    def _deliver(self, id: int, message: object) -> None:
        if inbox := self._inboxes.get(id):  # or else its caller has left
            inbox.put_nowait(message)

    def connection_lost(self, exc: Exception | None) -> None:
        """Fails every open question. asyncio calls it once the process has exited and its pipes are read."""
        self._next_check.cancel()
        self._process.close()
        self._exit.set_result(None)
        for id in self._inboxes:
            self._deliver(id, self._exit_error())


def _environment() -> dict[str, str]:
    """Asks glibc for huge pages, which shorten a step that waits on memory. The user's tunables come last, and win."""
    tunables = filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])
    return os.environ | {"GLIBC_TUNABLES": ":".join(tunables)}
