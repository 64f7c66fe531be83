"""The messages between the front and its children, and their framing.

A worker gets `Load` and answers `Progress` any number of times, then `Loaded` or an error. After that each `Call`
gets one `Answer`, and the outputs of one or a few steps come as one `Step`. It exits at once when its input closes.
"""

import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Encoded, Notice
from llamaserve.core.jobs import Job, Output, Prompt
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.requests import EmbedRequest, RerankRequest

HEADER = struct.Struct("<Q")  # the length of the pickle that follows
Result = TypeVar("Result")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


@dataclass(frozen=True, kw_only=True)
class Load:
    options: LoadOptions
    speculation: bool = True
    threads: int | None = None  # None counts the cores
    ram_cache_bytes: int | None = None  # None takes a share of the free memory
    disk_cache: Path | None = None  # one folder for all models
    disk_cache_bytes: int = 0


@dataclass(frozen=True)
class Progress:
    fraction: float


@dataclass(frozen=True)
class Loaded:
    device_buffers: Mapping[str, int]  # bytes that the engine allocated, by device
    host_bytes: int
    notices: tuple[Notice, ...] = ()


class Question(Generic[Result]):
    """Something a worker can be asked, typed by its answer."""


@dataclass(frozen=True)
class Tokenize(Question[list[int]]):
    prompt: Prompt
    context: int | None = None  # raise ContextOverflow, without reading it all, for a prompt far past this


@dataclass(frozen=True)
class Detokenize(Question[list[bytes]]):
    tokens: Sequence[int]


@dataclass(frozen=True)
class Start(Question[None]):
    """Checks the jobs and their grammars, then queues all of them or none. Outputs may overtake the answer."""

    jobs: Sequence[Job]


@dataclass(frozen=True)
class Encode(Question[Encoded]):
    request: EmbedRequest | RerankRequest


@dataclass(frozen=True)
class Call:
    id: int
    question: Question[Any]


@dataclass(frozen=True)
class Answer:
    id: int
    value: Any = None
    error: LlamaserveError | None = None


@dataclass(frozen=True)
class Cancel:
    jobs: Sequence[int]


@dataclass(frozen=True)
class Shutdown:
    """Saves what the disk cache should keep, then exits."""


@dataclass(frozen=True, slots=True)
class Step:
    outputs: Sequence[Output]
