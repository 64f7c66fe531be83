"""Runs a chat template in a child process (`jinja_process.py`), within limits of time, memory and output.

All models share the processes. A render has one to itself, and starts another if all are busy, so one model's slow
template does not hold up the rest.
"""

import io
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from queue import Empty, LifoQueue, SimpleQueue
from typing import Any

import psutil

from llamaserve.core.errors import InvalidRequest, LimitExceeded, ModelUnavailable
from llamaserve.core.threads import in_daemon_thread

# The limits were chosen by hand, far above what published templates need. Each grows with the conversation's bytes.
BASE_SECONDS = 1
BYTES_PER_SECOND = 25_000  # some published templates take quadratic time
MAX_SECONDS = 30
COMPILE_SECONDS = 5
BASE_MEMORY = 2**27
MEMORY_PER_BYTE = 32
BASE_OUTPUT_LENGTH = 2**20
OUTPUT_PER_BYTE = 8

_POLL_SECONDS = 0.01  # a process can fill only some tens of megabytes in this time
_WAIT_FOR_IDLE_SECONDS = 0.1  # about what it takes to start another process
_MAX_IDLE_PROCESSES = 4

if sys.platform == "win32":
    _TIMED_OUT_EXIT_CODE = 1
else:
    _TIMED_OUT_EXIT_CODE = -signal.SIGPROF


class TemplateFailed(InvalidRequest):
    """The template is not valid Jinja, or it refuses a conversation."""


class TemplateTooCostly(LimitExceeded):
    def __init__(self, what: str) -> None:
        super().__init__(f"The chat template was stopped because it {what}.")


def run_template(source: str, variables: dict[str, Any] | None) -> tuple[str, float]:
    """Returns a template's output, and the CPU seconds that it took. Without variables, it only compiles it."""
    try:
        process = _idle_processes.get(timeout=_WAIT_FOR_IDLE_SECONDS)
    except Empty:
        process = _JinjaProcess()
    try:
        return process.run(source, variables)
    finally:
        if _idle_processes.qsize() < _MAX_IDLE_PROCESSES:
            _idle_processes.put(process)
        else:
            process.stop()


class _JinjaProcess:
    """One child process, for one thread at a time. It starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, source: str, variables: dict[str, Any] | None) -> tuple[str, float]:
        pickled = None if variables is None else _pickle_unshared(variables)
        size = len(pickled or b"")
        seconds = min(BASE_SECONDS + size / BYTES_PER_SECOND, MAX_SECONDS)
        memory = BASE_MEMORY + MEMORY_PER_BYTE * size
        max_length = BASE_OUTPUT_LENGTH + OUTPUT_PER_BYTE * size
        try:
            request = pickle.dumps((COMPILE_SECONDS, seconds, memory, max_length)) + pickle.dumps((source, pickled))
            outcome, text, seconds_used = self._exchange(request, memory)
        except BaseException:  # such as Ctrl-C: the reply that is still to come must not answer the next request
            self.stop()
            raise
        match outcome:
            case "ok":
                return text, seconds_used
            case "invalid":
                raise TemplateFailed(f"The chat template is not valid Jinja: {text}")
            case "refused":
                raise TemplateFailed(f"The chat template refuses this conversation: {text}", "messages")
        self.stop()
        causes = {
            "timed_out": f"ran for more than {seconds if pickled else COMPILE_SECONDS:.0f} s",
            "out_of_memory": f"took more than {memory >> 20} MiB of memory",
            "too_long": f"wrote more than {max_length} characters",
            "recursion": "calls itself without end",
            "crashed": "crashed the process that ran it",
        }
        raise TemplateTooCostly(causes[outcome])

    def stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
            with suppress(OSError):  # a part of a request may be left in the buffer
                assert self._child.stdin
                self._child.stdin.close()
            self._child = None

    def _exchange(self, request: bytes, memory: int) -> tuple[str, str, float]:
        """Sends a request, and watches the child's memory until it replies or dies."""
        if not self._child or self._child.poll() is not None:
            self._start()
        assert self._child and self._child.stdin
        with suppress(OSError):  # a child that has died is noticed below
            self._child.stdin.write(request)
            self._child.stdin.flush()
        was_slow = False
        while True:
            try:
                reply: tuple[str, str, float] | None = self._replies.get(timeout=_POLL_SECONDS)
            except Empty:
                if self._resident_bytes() > memory:
                    return "out_of_memory", "", 0
                was_slow = True
                continue
            if reply is None:
                return "timed_out" if self._child.wait() == _TIMED_OUT_EXIT_CODE else "crashed", "", 0
            if was_slow and self._resident_bytes() > BASE_MEMORY // 2:
                self.stop()  # the memory that it has kept would count against the next template
            return reply

    def _resident_bytes(self) -> int:
        try:
            return int(self._interpreter.memory_info().rss)
        except psutil.Error:  # it has just died
            return 0

    def _start(self) -> None:
        self.stop()
        # -P keeps the current folder, which may hold anything, off the child's import path.
        command = [sys.executable, "-P", "-m", "llamaserve.chat.rendering.jinja_process"]
        failure = "The process that runs chat templates could not be started. Close other programs, and try again."
        try:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        except OSError as error:
            raise ModelUnavailable(f"{failure} ({error.strerror})") from None
        self._child = child
        self._replies = replies = SimpleQueue[Any]()
        in_daemon_thread(lambda: _read_replies(child, replies))
        pid = replies.get()
        if pid is None:
            raise ModelUnavailable(failure)
        self._interpreter = psutil.Process(pid)


def _read_replies(child: subprocess.Popen[bytes], replies: SimpleQueue[Any]) -> None:
    """Queues each message of the child, then None. This takes a thread, since Windows can't poll a pipe."""
    assert child.stdout
    try:
        with child.stdout:
            while True:
                replies.put(pickle.load(child.stdout))  # raises once the child has gone
    finally:
        replies.put(None)


def _pickle_unshared(variables: dict[str, Any]) -> bytes:
    """Pickles a repeated value each time that it occurs, so that the size is that of the whole conversation."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True
    pickler.dump(variables)
    return buffer.getvalue()


_idle_processes: LifoQueue[_JinjaProcess] = LifoQueue()  # the one used last is the likeliest to have a template cached
_idle_processes.put(_JinjaProcess())
