"""Holds a reply's events: in a queue until the client reads them, or folded into one object for a plain reply."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass, field
from typing import Literal

from llamaserve.core.errors import LimitExceeded, ReplyTooLarge
from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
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
class Block:
    """A run of text or of reasoning, or one tool call."""

    index: int  # among its choice's blocks
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    is_truncated: bool = False  # the reply reached a limit inside this block

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Choice:
    """One of a request's `n` replies."""

    logprobs: list[TokenLogprob] = field(default_factory=list)
    finished: Finished | None = None
    blocks: list[Block] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(block.text for block in self.blocks if block.kind == "reasoning")

    @property
    def calls(self) -> list[ToolCall]:
        return [ToolCall(block.call_id, block.name, block.text) for block in self.blocks if block.kind == "call"]

    def take_logprobs(self) -> list[TokenLogprob]:
        """Returns the logprobs since the last call. They come before their text, and clients want the two together."""
        taken, self.logprobs = self.logprobs, []
        return taken

    def add(self, event: Event) -> None:
        match event:
            case TextDelta() | ReasoningDelta():
                kind: Literal["text", "reasoning"] = "text" if isinstance(event, TextDelta) else "reasoning"
                if not self.blocks or self.blocks[-1].kind != kind:
                    self.blocks.append(Block(len(self.blocks), kind))
                self.blocks[-1].pieces.append(event.text)
            case CallStarted():
                self.blocks.append(Block(len(self.blocks), "call", event.id, event.name))
            case ArgumentsDelta():  # a call's arguments follow it at once
                self.blocks[-1].pieces.append(event.text)
            case Logprobs():
                self.logprobs += event.tokens
            case Finished():
                self.finished = event
                if self.blocks:
                    self.blocks[-1].is_truncated = event.reason == "length"


@dataclass
class Reply:
    """All that a request has produced so far."""

    model: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    choices: list[Choice] = field(default_factory=list)
    size: int = 0  # about the bytes of its JSON, once folded

    @property
    def ends(self) -> list[Finished]:
        return [choice.finished for choice in self.choices if choice.finished]

    @property
    def usage(self) -> Usage:
        """The sum over the choices that have finished."""
        return Usage(*map(sum, zip(*(astuple(end.usage) for end in self.ends), strict=True)))

    @property
    def notices(self) -> tuple[Notice, ...]:
        return tuple(dict.fromkeys(notice for end in self.ends for notice in end.notices))

    @property
    def first_unfinished(self) -> int:
        """The index of a choice that is still being written, or has yet to begin."""
        return next((index for index, choice in enumerate(self.choices) if not choice.finished), len(self.choices))

    def choice(self, index: int) -> Choice:
        """Returns a choice, which is empty until its first event."""
        while len(self.choices) <= index:
            self.choices.append(Choice())
        return self.choices[index]

    def add(self, event: Event) -> None:
        if isinstance(event, Accepted):
            self.model, self.sampling = event.model, event.sampling
        else:
            self.choice(event.choice).add(event)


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
