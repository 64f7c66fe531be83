"""A plain reply is the streamed one, folded."""

from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field

from llamaserve.core.errors import ReplyTooLarge
from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
    Delta,
    Event,
    Finished,
    Logprobs,
    Notice,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    Usage,
)
from llamaserve.core.requests import ToolCall
from llamaserve.core.sampling import Sampling

_LOGPROB_BYTES = 72


@dataclass
class Choice:
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finished: Finished | None = None
    deltas: list[Delta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, TextDelta))

    @property
    def reasoning(self) -> str:
        return "".join(delta.text for delta in self.deltas if isinstance(delta, ReasoningDelta))

    @property
    def calls(self) -> list[ToolCall]:
        calls: dict[int, tuple[CallStarted, list[str]]] = {}
        for delta in self.deltas:
            if isinstance(delta, CallStarted):
                calls[delta.index] = delta, []
            elif isinstance(delta, ArgumentsDelta):
                calls[delta.index][1].append(delta.text)
        return [ToolCall(call.id, call.name, "".join(arguments)) for call, arguments in calls.values()]

    def add(self, event: Event) -> None:
        if isinstance(event, Delta):
            self.deltas.append(event)
        elif isinstance(event, Logprobs):
            self.logprobs += event.tokens
        elif isinstance(event, Finished):
            self.finished = event


@dataclass
class Reply:
    model: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    choices: list[Choice] = field(default_factory=list)
    size: int = 0  # about the bytes of its JSON, once folded

    @property
    def usage(self) -> Usage:
        """The sum over the choices that have finished."""
        counts = [astuple(choice.finished.usage) for choice in self.choices if choice.finished]
        return Usage(*map(sum, zip(*counts, strict=True)))

    @property
    def notices(self) -> tuple[Notice, ...]:
        ends = [choice.finished for choice in self.choices if choice.finished]
        return tuple(dict.fromkeys(notice for end in ends for notice in end.notices))

    def add(self, event: Event) -> None:
        if isinstance(event, Accepted):
            self.model, self.sampling = event.model, event.sampling
            return
        while len(self.choices) <= event.choice:
            self.choices.append(Choice())
        self.choices[event.choice].add(event)


async def fold(events: AsyncIterator[Event], most_bytes: int | None = None) -> Reply:
    reply = Reply()
    async for event in events:
        reply.add(event)
        reply.size += _size(event)
        if most_bytes is not None and reply.size > most_bytes:
            raise too_large(most_bytes)
    return reply


def too_large(limit: int) -> ReplyTooLarge:
    return ReplyTooLarge(limit, "Stream it, lower `n`, `top_logprobs` or `max_tokens`")


def _size(event: Event) -> int:
    if isinstance(event, Logprobs):
        return sum(_LOGPROB_BYTES * (1 + len(token.top)) for token in event.tokens)
    return len(event.text) if isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta) else 0
