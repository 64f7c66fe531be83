"""What comes back: one `Accepted`, then each choice's deltas and its `Finished`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from llamaserve.core.sampling import Sampling

StopCause = Literal["end_token", "stop_string", "grammar", "max_tokens", "context_full", "loop"]
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Notice:
    """Something the user should know about a reply or a model: one entry of a reply's `warnings`."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    id: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Timings:
    prompt_seconds: float  # from acceptance to the first token
    reply_seconds: float


@dataclass(frozen=True, slots=True)
class Accepted:
    """The model is loaded and the prompt fits."""

    model: str
    prompt_tokens: int
    context: int
    sampling: Sampling = field(default_factory=Sampling)  # in force, from all its sources
    may_reason: bool = False  # the reply is likely to begin with reasoning


@dataclass(frozen=True, slots=True)
class TextDelta:
    choice: int
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    choice: int
    text: str


@dataclass(frozen=True, slots=True)
class CallStarted:
    choice: int
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    choice: int
    index: int
    text: str


@dataclass(frozen=True, slots=True)
class Logprobs:
    choice: int
    tokens: tuple[TokenLogprob, ...]


@dataclass(frozen=True, slots=True)
class TokenProgress:
    """How far a reply has come, for requests that ask. It precedes the text that it counts."""

    choice: int
    usage: Usage
    read: int  # of the prompt's tokens, the cached ones included
    timings: Timings = Timings(0, 0)


@dataclass(frozen=True, slots=True)
class Finished:
    choice: int
    reason: FinishReason
    cause: StopCause
    stop_string: str | None
    usage: Usage  # a prompt is counted with its first choice only, so that the choices add up
    timings: Timings
    notices: tuple[Notice, ...]
    tokens: tuple[int, ...] = ()


Delta = TextDelta | ReasoningDelta | CallStarted | ArgumentsDelta
Event = Accepted | TokenProgress | Delta | Logprobs | Finished


@dataclass(frozen=True)
class Encoded:
    """One row an input: a unit vector for an embedding, a single raw score for a reranked document."""

    rows: Sequence[Sequence[float]]
    tokens: int
    notices: tuple[Notice, ...] = ()
    model: str = ""
