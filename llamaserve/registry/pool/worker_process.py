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
from llamaserve.registry.activity import Activity
from llamaserve.registry.child import child_command
from llamaserve.registry.exits import explain_exit, last_lines, starting
from llamaserve.registry.pool.watchdog import LOOK_SECONDS, Watchdog

log = logging.getLogger(__name__)

_STDOUT = 1
_LOG_BYTES = 4096
_SECONDS_TO_SAVE = 30  # for the disk cache, before a worker that was told to stop is killed

# In a group of its own, a worker misses the signals meant for the front, which lets replies finish first.
_OWN_GROUP: dict[str, Any] = {"process_group": 0}
if sys.platform == "win32":
    _OWN_GROUP = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


class WorkerProcess(asyncio.SubprocessProtocol):
    loaded: wire.Loaded

    def __init__(self, name: str, load: wire.Load, on_progress: Callable[[float], None]) -> None:
        self._name, self._load = name, load
        self._on_progress = on_progress
        self._inboxes: dict[int, asyncio.Queue[object]] = {}  # by question: its answer, then any outputs
        self._unread = bytearray()
        self._log: deque[int] = deque(maxlen=_LOG_BYTES)
        self._exit: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopped = False
        self._stalled: TimedOut | None = None

    @classmethod
    async def start(cls, name: str, load: wire.Load, on_progress: Callable[[float], None]) -> Self:
        with starting(f"The worker of '{name}'"):
            _, worker = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(name, load, on_progress),
                *child_command("llamaserve.worker"),
                env=_environment(),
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
            return cast(wire.Result, await self._next(question.id))

    async def responds(self) -> bool:
        with contextlib.suppress(ModelUnavailable):
            await self.ask(wire.Detokenize(()))
        return self.alive

    async def run(
        self, job: Job | EncodeJob, on_output: Callable[[Output], None], on_start: Callable[[int], None] | None = None
    ) -> None:
        """Returns when every reply has ended. `on_start` gets the prompts' tokens. Any error cancels the job."""
        with self._asking(wire.Start(job, id=job.id)):
            try:
                tokens, unfinished = await self._next(job.id), job.replies
                if on_start:
                    on_start(tokens)
                while unfinished:
                    on_output(output := await self._next(job.id))
                    unfinished -= output.is_last
            except BaseException:
                self._send(wire.Cancel(job.id))
                raise

    @property
    def alive(self) -> bool:
        return not self._exit.done()

    def stop(self) -> None:
        self._stopped = True
        self._send(wire.Shutdown())
        deadline = asyncio.get_running_loop().call_later(_SECONDS_TO_SAVE, self._kill)
        self._exit.add_done_callback(lambda _: deadline.cancel())

    async def wait(self) -> None:
        """Returns when the process has gone, or raises WorkerDied if nobody had asked it to go."""
        await asyncio.shield(self._exit)
        if not self._stopped:
            raise self._why_gone()

    def _why_gone(self) -> ModelUnavailable:
        if self._stopped:  # nothing else stops a worker that has requests
            return ShuttingDown()
        if path := self._load.plan.options.files.overwritten():
            return FileChanging(
                f"{path} was overwritten while '{self._name}' was using it, so the reply was ended. Send the request "
                "again. To replace a model in use, write the new file under another name, then rename it."
            )
        if self._stalled:
            return self._stalled
        return explain_exit(f"The worker of '{self._name}'", self._process.get_returncode() or 0, bytes(self._log))

    @contextlib.contextmanager
    def _asking(self, question: wire.Question[Any]) -> Iterator[None]:
        if not self.alive:
            raise self._why_gone()
        self._inboxes[question.id] = asyncio.Queue()
        try:
            self._send(question)
            yield
        finally:
            del self._inboxes[question.id]

    async def _next(self, id: int) -> Any:
        message = await self._inboxes[id].get()
        if not isinstance(message, LlamaserveError):
            return message
        if message.code == LlamaserveError.code:  # a fault of the worker's own, whose traceback it has printed
            log.error("The worker of '%s' failed:\n%s", self._name, last_lines(bytes(self._log)))
        raise message

    def _send(self, message: object) -> None:
        if not self._input.is_closing():
            self._input.write(wire.frame(message))

    def _watch(self) -> None:
        if not self._inboxes:
            self._watchdog.rest()
        elif error := self._watchdog.look(is_loaded=self._load.id not in self._inboxes):
            self._stalled = error
            self._kill()
        elif self._watchdog.wants_ping:
            self._send(wire.Ping())
        self._next_look = asyncio.get_running_loop().call_later(LOOK_SECONDS, self._watch)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self._watchdog = Watchdog(self._name, self._load, Activity(self._process.get_pid()))
        self._watch()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self._log.extend(data)
            return
        self._unread += data
        for message in wire.take_messages(self._unread):
            self._watchdog.heard(message)
            match message:
                case list(outputs):
                    for output in outputs:
                        self._deliver(output.job, output.error or output)
                case wire.Answer(id, value):
                    self._deliver(id, value)
                case wire.Progress(fraction):
                    self._on_progress(fraction)
                case wire.CacheUnwritable(reason) if folder := self._load.resources.disk_cache:
                    warn_unwritable(folder.parent, reason)

    def _deliver(self, id: int, message: object) -> None:
        if inbox := self._inboxes.get(id):  # or else its caller has left
            inbox.put_nowait(message)

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has exited, and all that it wrote has been read."""
        self._next_look.cancel()
        self._process.close()
        self._exit.set_result(None)
        for id in self._inboxes:
            self._deliver(id, self._why_gone())


def _environment() -> dict[str, str]:
    """Asks glibc for huge pages, which shorten a step that waits on memory. The user's tunables come last, and win."""
    tunables = filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])
    return os.environ | {"GLIBC_TUNABLES": ":".join(tunables)}
