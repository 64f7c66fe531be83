"""The front's handle on one worker process. `core.wire` describes the conversation."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, cast

from llamaserve.core import wire
from llamaserve.core.errors import LlamaserveError, ModelUnavailable, ShuttingDown, WorkerDied
from llamaserve.core.jobs import Job, Output
from llamaserve.registry.child import LAST_LINES, child_command

log = logging.getLogger(__name__)

_STDOUT = 1
_LOG_BYTES = 4096
_SECONDS_TO_SAVE = 30  # for the disk cache, before a worker that was told to stop is killed


class Listener(Protocol):
    """Follows the jobs of one request. It is called straight from the pipe, with no task or queue between."""

    def on_start(self) -> None: ...

    def on_output(self, output: Output) -> None: ...


class _Run:
    def __init__(self, jobs: Sequence[Job], listener: Listener) -> None:
        self.unfinished = {job.id for job in jobs}
        self.done = asyncio.get_running_loop().create_future()
        self._listener = listener
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._listener.on_start()

    def deliver(self, output: Output) -> None:
        if self.done.done():
            return
        if output.error:
            self.done.set_exception(output.error)
            return
        if output.finish:
            self.unfinished.discard(output.job)
        try:
            self.start()  # an output may overtake the answer to `Start`
            self._listener.on_output(output)
        except Exception as error:  # it must cost this request alone, not the pipe that all share
            self.done.set_exception(error)
        else:
            if not self.unfinished:
                self.done.set_result(None)


class WorkerProcess(asyncio.SubprocessProtocol):
    loaded: wire.Loaded

    def __init__(self, name: str, on_progress: Callable[[float], None]) -> None:
        loop = asyncio.get_running_loop()
        self.ids = itertools.count(1)  # for jobs and calls; 0 is the load
        self._name = name
        self._on_progress = on_progress
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._runs: dict[int, _Run] = {}
        self._unread = bytearray()
        self._log: deque[int] = deque(maxlen=_LOG_BYTES)
        self._exit: asyncio.Future[None] = loop.create_future()
        self._stopped = False

    @classmethod
    async def start(cls, name: str, load: wire.Load, on_progress: Callable[[float], None]) -> Self:
        # In a group of its own, a worker misses the signals meant for the front, which lets replies finish first.
        _, worker = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(name, on_progress), *child_command("llamaserve.worker"), process_group=0, env=_environment()
        )
        try:
            worker.loaded = await worker._exchange(0, load)
        except BaseException:
            worker._kill()
            await asyncio.shield(worker._exit)
            raise
        return worker

    async def ask(self, question: wire.Question[wire.Result]) -> wire.Result:
        call = wire.Call(next(self.ids), question)
        try:
            return cast(wire.Result, await self._exchange(call.id, call))
        except LlamaserveError as error:
            if error.code == LlamaserveError.code:  # a fault of the worker's own, whose traceback it has printed
                log.error("The worker of '%s' failed:\n%s", self._name, self._last_lines())
            raise

    async def responds(self) -> bool:
        with contextlib.suppress(ModelUnavailable):
            await self.ask(wire.Detokenize(()))
        return self.alive

    async def run(self, jobs: Sequence[Job], listener: Listener) -> None:
        """Returns when every job has finished. Cancelling the call cancels the jobs."""
        run = _Run(jobs, listener)
        self._runs.update(dict.fromkeys(run.unfinished, run))
        try:
            await self.ask(wire.Start(jobs))
            run.start()
            await asyncio.wait([run.done, self._exit], return_when=asyncio.FIRST_COMPLETED)
            if not run.done.done():
                raise self._why_gone()
            run.done.result()
        finally:
            for job in jobs:
                del self._runs[job.id]
            if run.unfinished:
                self._send(wire.Cancel(list(run.unfinished)))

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
        return WorkerDied(_describe_exit(self._name, self._process.get_returncode() or 0, self._last_lines()))

    def _last_lines(self) -> str:
        return "\n".join(bytes(self._log).decode(errors="replace").strip().splitlines()[-LAST_LINES:])

    async def _exchange(self, id: int, message: object) -> Any:
        if not self.alive:
            raise self._why_gone()
        self._answers[id] = asyncio.get_running_loop().create_future()
        try:
            self._send(message)
            return await self._answers[id]
        finally:
            del self._answers[id]

    def _send(self, message: object) -> None:
        if not self._input.is_closing():
            self._input.write(wire.frame(message))

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd != _STDOUT:
            self._log.extend(data)
            return
        unread = self._unread
        unread += data
        while len(unread) >= wire.HEADER.size:
            end = wire.HEADER.size + wire.HEADER.unpack_from(unread)[0]
            if len(unread) < end:
                return
            message = pickle.loads(unread[wire.HEADER.size : end])
            del unread[:end]
            self._receive(message)

    def _receive(self, message: object) -> None:
        match message:
            case wire.Step():
                for output in message.outputs:
                    if run := self._runs.get(output.job):
                        run.deliver(output)
            case wire.Answer():
                self._settle(message.id, message.value, message.error)
            case wire.Progress():
                self._on_progress(message.fraction)
            case wire.Loaded():
                self._settle(0, message)
            case LlamaserveError():
                self._settle(0, error=message)

    def _settle(self, id: int, value: object = None, error: Exception | None = None) -> None:
        answer = self._answers.get(id)
        if answer is None or answer.done():  # its caller has left
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(value)

    def connection_lost(self, exc: Exception | None) -> None:
        """The process has exited, and all that it wrote has been read."""
        self._process.close()
        self._exit.set_result(None)
        for id in self._answers:
            self._settle(id, error=self._why_gone())


def _environment() -> dict[str, str]:
    """Asks glibc for huge pages, which shorten a step that waits on memory. The user's tunables come last, and win."""
    tunables = filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")])
    return os.environ | {"GLIBC_TUNABLES": ":".join(tunables)}


def _describe_exit(name: str, status: int, last_lines: str) -> str:
    cause = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
    hint = " The system kills a process this way when memory runs out." if status == -9 else ""
    return f"The worker of '{name}' died ({cause}).{hint}" + (last_lines and f" The engine's last lines:\n{last_lines}")
