"""Holds a reply's events: in a queue until the client reads them, or folded into one object for a plain reply."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field

from llamaserve.core.errors import LimitExceeded, ReplyTooLarge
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

_LOGPROB_BYTES = 72  # about the JSON of one token's logprob
_EVENT_BYTES = 128  # about what Python needs for one event, beside its content
_BURST = 2048  # events that one reader may catch up on before the others get a turn; chosen by hand


class EventQueue:
    """Holds a request's events until its client reads them, so that a slow client never slows the worker."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()  # None marks the end

    def put(self, event: Event) -> None:
        self._bytes += _EVENT_BYTES + _content_bytes(event)
        if self._bytes > self._most_bytes:
            raise LimitExceeded(
                f"The client left more than {self._most_bytes} bytes of the reply unread, so the rest was dropped "
                "(max_unread). Read the stream as it comes, or start the server with a higher LLAMASERVE_MAX_UNREAD."
            )
        self._events.put_nowait(event)

    async def read(self, writer: asyncio.Task[None]) -> AsyncIterator[Event]:
        """Yields every event in order until the `writer` task ends, and then raises its error, if it had one."""
        writer.add_done_callback(lambda _: self._events.put_nowait(None))
        count = 0
        while event := await self._events.get():
            self._bytes -= _EVENT_BYTES + _content_bytes(event)
            yield event
            count += 1
            if count % _BURST == 0:
                await asyncio.sleep(0)  # `get` gives no other task a turn while there are events
        writer.result()


@dataclass
class Choice:
    """The events of one of a request's `n` replies."""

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
    """All that a request has produced so far."""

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
    """Collects a stream into one reply, and raises as soon as that is larger than `most_bytes`."""
    reply = Reply()
    async for event in events:
        reply.add(event)
        reply.size += _content_bytes(event)
        if most_bytes is not None and reply.size > most_bytes:
            raise too_large(most_bytes)
    return reply


def too_large(limit: int) -> ReplyTooLarge:
    return ReplyTooLarge(limit, "Stream it, lower `n`, `top_logprobs` or `max_tokens`")


def _content_bytes(event: Event) -> int:
    """Estimates the size of an event's text or logprobs."""
    if isinstance(event, Logprobs):
        return sum(_LOGPROB_BYTES * (1 + len(token.top)) for token in event.tokens)
    return len(event.text) if isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta) else 0
