"""Runs a chat template in a child process (`jinja_process.py`), within limits of time, memory and output.

All models share the processes. A render has one to itself, and starts another if all are busy, so one model's slow
template does not hold up the rest.
"""

import io
import math
import pickle
import signal
import sys
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, LifoQueue
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

import psutil

from llamaserve.core.errors import InvalidRequest, LimitExceeded, ModelUnavailable
from llamaserve.core.threads import in_daemon_thread

# The limits were chosen by hand, far above what published templates need. Most grow with the conversation's bytes.
BASE_SECONDS = 1
BYTES_PER_SECOND = 25_000  # some published templates take quadratic time
MAX_SECONDS = 30
COMPILE_SECONDS = 5
BASE_MEMORY = 2**27
MEMORY_PER_BYTE = 32
BASE_OUTPUT_LENGTH = 2**20
OUTPUT_PER_BYTE = 8
MAX_SOURCE_LENGTH = 2**18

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


class Template:
    """A model's chat template, with its BOS and EOS tokens."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        """Raises TemplateFailed if the source is not valid Jinja, and TemplateTooCostly if it passes a limit."""
        if len(source) > MAX_SOURCE_LENGTH:
            raise TemplateTooCostly(f"is longer than {MAX_SOURCE_LENGTH} characters")
        self.source = source
        self.seconds_left = math.inf  # of CPU time, for all renders together. It is set while the template is probed.
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._run(None)

    def render(self, messages: list[dict[str, Any]], /, **variables: Any) -> str:
        """Raises TemplateFailed if the template refuses the messages, and TemplateTooCostly if it passes a limit."""
        if self.seconds_left < 0:
            raise TemplateTooCostly("is too slow on short conversations")
        return self._run(_pickle_unshared({**variables, **self._tokens, "messages": messages}))

    def _run(self, pickled_variables: bytes | None) -> str:
        """Returns the template's output. Without variables, it only compiles the template."""
        size = len(pickled_variables or b"")
        seconds = min(BASE_SECONDS + size / BYTES_PER_SECOND, MAX_SECONDS)
        memory = BASE_MEMORY + MEMORY_PER_BYTE * size
        max_length = BASE_OUTPUT_LENGTH + OUTPUT_PER_BYTE * size
        limits = pickle.dumps((COMPILE_SECONDS, seconds, memory, max_length))
        outcome, text, seconds_used = _ask_a_process(limits + pickle.dumps((self.source, pickled_variables)), memory)
        self.seconds_left -= seconds_used  # a refusal counts too
        match outcome:
            case "ok":
                return text
            case "invalid":
                raise TemplateFailed(f"The chat template is not valid Jinja: {text}")
            case "refused":
                raise TemplateFailed(f"The chat template refuses this conversation: {text}", "messages")
        causes = {
            "timed_out": f"ran for more than {seconds if pickled_variables else COMPILE_SECONDS:.0f} s",
            "out_of_memory": f"took more than {memory >> 20} MiB of memory",
            "too_long": f"wrote more than {max_length} characters",
            "crashed": "crashed the process that ran it",
        }
        raise TemplateTooCostly(causes[outcome])


def _ask_a_process(request: bytes, memory: int) -> tuple[str, str, float]:
    """Has an idle process, or a new one, run a request. Returns the outcome's name, its text and the CPU seconds."""
    try:
        process = _idle_processes.get(timeout=_WAIT_FOR_IDLE_SECONDS)
    except Empty:
        process = _JinjaProcess()
    outcome = ""
    try:
        outcome, text, seconds = process.exchange(request, memory)
        return outcome, text, seconds
    finally:
        is_surplus = _idle_processes.qsize() >= _MAX_IDLE_PROCESSES
        # After a passed limit or Ctrl-C, a reply may be still to come, and must not answer the next request.
        if is_surplus or outcome not in ("ok", "invalid", "refused"):
            process.stop()
        if not is_surplus:
            _idle_processes.put(process)


class _JinjaProcess:
    """One child process, for one thread at a time. It starts on first use, and again after it was killed."""

    def __init__(self) -> None:
        self._child: Popen[bytes] | None = None

    def stop(self) -> None:
        if self._child:
            # Leaving the block closes the pipes, which fails if a part of a request is left in the buffer.
            with suppress(OSError), self._child:
                self._child.kill()
            self._child = None

    def exchange(self, request: bytes, memory: int) -> tuple[str, str, float]:
        """Sends a request, and watches the child's memory until it replies or dies."""
        if not self._child or self._child.poll() is not None:
            self._start()
        assert self._child and self._child.stdin
        with suppress(OSError):  # a child that has died is noticed below
            self._child.stdin.write(request)
            self._child.stdin.flush()
        reply = self._receive()
        was_slow = False
        while not wait([reply], _POLL_SECONDS).done:
            if self._resident_bytes() > memory:
                return "out_of_memory", "", 0
            was_slow = True
        if reply.exception():
            return "timed_out" if self._child.wait() == _TIMED_OUT_EXIT_CODE else "crashed", "", 0
        if was_slow and self._resident_bytes() > BASE_MEMORY // 2:
            self.stop()  # the memory that it has kept would count against the next template
        return tuple(reply.result())

    def _receive(self) -> Future[Any]:
        """Reads the child's next message on a thread, since Windows can't poll a pipe. It fails if the child dies."""
        assert self._child and self._child.stdout
        return in_daemon_thread(partial(pickle.load, self._child.stdout))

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
            self._child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            self._interpreter = psutil.Process(self._receive().result())
        except OSError as error:
            raise ModelUnavailable(f"{failure} ({error.strerror})") from None
        except (EOFError, pickle.UnpicklingError):
            raise ModelUnavailable(failure) from None


def _pickle_unshared(variables: dict[str, Any]) -> bytes:
    """Pickles a repeated value each time that it occurs, so that the size is that of the whole conversation."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True
    pickler.dump(variables)
    return buffer.getvalue()


_idle_processes: LifoQueue[_JinjaProcess] = LifoQueue()  # the one used last is the likeliest to have a template cached
_idle_processes.put(_JinjaProcess())
