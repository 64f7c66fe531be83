"""The messages between the front and its children, and their framing.

Each `Question` gets one `Answer`. A worker's first is `Load`, whose answer may follow some `Progress`.
After the answer to a `Start` come its job's outputs, in lists that all jobs share. A child exits when its input closes.
"""

import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from llamaserve.core.events import Notice
from llamaserve.core.jobs import EncodeJob, Job, Prompt, new_id
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import Speculation

_HEADER = struct.Struct("<Q")  # the length of the pickle that follows
Result = TypeVar("Result")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(body)) + body


def take_messages(unread: bytearray) -> Iterator[Any]:
    """Removes the whole frames from the start of `unread`, and yields their messages."""
    while len(unread) >= _HEADER.size:
        end = _HEADER.size + _HEADER.unpack_from(unread)[0]
        if len(unread) < end:
            return
        message = pickle.loads(unread[_HEADER.size : end])
        del unread[:end]
        yield message


def read_messages(stream: BufferedIOBase) -> Iterator[Any]:
    """Waits for each message and yields it, until the stream closes."""
    unread = bytearray()
    for data in iter(partial(stream.read1, 2**16), b""):
        unread += data
        yield from take_messages(unread)


@dataclass(frozen=True)
class Question(Generic[Result]):
    """A message that a worker responds to, typed by its result."""

    id: int = field(default_factory=new_id, kw_only=True)


@dataclass(frozen=True)
class Answer:
    id: int
    value: Any  # the result, or a LlamaserveError to raise


@dataclass(frozen=True)
class CarryOver:
    """The files in which a prompt cache passes from worker to worker: inherited descriptors, or on Windows paths."""

    previous: int | str | None
    next: int | str
    most_bytes: int

    @property
    def descriptors(self) -> list[int]:
        return [name for name in (self.previous, self.next) if isinstance(name, int)]


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What the server's settings allow each worker."""

    threads: int | None = None  # None counts the cores
    disk_cache: Path | None = None  # one folder for all models
    disk_cache_bytes: int = 0
    carry_over: CarryOver | None = None  # in place of the disk cache, where that is off
    stall_seconds: float = 20  # without progress, after which the front kills it
    warm_up_seconds: float = 120  # for its first steps, in which a driver may compile its kernels
    debug: bool = False  # the worker also writes the engine's info lines and its own debug lines to stderr


@dataclass(frozen=True)
class Loaded:
    device_buffers: Mapping[str, int]  # bytes that the engine allocated, by device
    host_bytes: int
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Load(Question[Loaded]):
    """Asks a new worker to load a model by its plan."""

    plan: Plan
    speculation: Speculation
    resources: Resources


class ByteFraction(float):
    """A download's progress. It passes for a plain fraction with those who show no sizes."""

    total: int

    @classmethod
    def of(cls, done: int, total: int) -> Self:
        fraction = cls(min(1, done / (total or 1)))
        fraction.total = total
        return fraction


@dataclass(frozen=True)
class Progress:
    fraction: float


@dataclass(frozen=True)
class Start(Question[int]):
    """Asks a worker to tokenize, check and queue a job. It has the job's id, and its result is the prompt tokens."""

    job: Job | EncodeJob


@dataclass(frozen=True)
class Count(Question[int]):
    """Asks how many tokens a prompt has, with those of its pictures."""

    prompt: Prompt
    context: int | None = None  # raise ContextOverflow, without tokenizing it all, for a prompt far past this


@dataclass(frozen=True)
class ReadAhead(Question[None]):
    """Tells a worker how the prompt after a job's reply will begin, for it to prefill while it is idle."""

    job: int
    prompt: Prompt
    keeps_reply: bool  # the client may instead send the reply back as it was generated


@dataclass(frozen=True)
class Tokenize(Question[Sequence[int]]):
    prompt: Prompt
    most: int | None = None  # the result ends after so many tokens


@dataclass(frozen=True)
class Detokenize(Question[list[bytes]]):
    tokens: Sequence[int]


@dataclass(frozen=True)
class Ping:
    """Gets a `Pong` at once, whatever the worker is doing."""


@dataclass(frozen=True)
class Pong:
    step: int | None  # the number of the step that is running; None while it waits for work
    step_seconds: float  # the longest that a step is known to take


@dataclass(frozen=True)
class CacheUnwritable:
    """Tells the front that the disk cache could not be written."""

    reason: str


@dataclass(frozen=True)
class Cancel:
    job: int


@dataclass(frozen=True)
class Shutdown:
    """Asks a worker to save its prompt cache, and then to exit."""

    carries_over: bool = True  # False when the server stops, and only the disk cache is worth writing
