"""Sends a generation's events, streamed or folded, in the form of a dialect's `Writer`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from time import monotonic
from typing import Generic, TypeVar

from starlette.types import Receive, Scope, Send

from llamaserve.api.encoding import Json, json_response, large_response, sse
from llamaserve.api.http.errors import client_error, openai_error
from llamaserve.api.http.route import Result
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import ArgumentsDelta, Delta, Event, Finished, ReasoningDelta, TextDelta
from llamaserve.core.requests import TextRequest
from llamaserve.service.reply import Block, Reply, fold, too_large
from llamaserve.service.service import Service

HEARTBEAT_SECONDS = 10.0
_SMALL_REPLY = 2**17  # bytes; a larger reply is encoded on a thread. Chosen by hand.

Item = TypeVar("Item")


class Framing(ABC, Generic[Item]):
    """Writes a stream's text: `opening`, each event's `frames`, then `closing` or `failure`."""

    media_type = "text/event-stream"

    @abstractmethod
    def frames(self, event: Item) -> str:
        """Returns the text to send for an event, which may be empty. It runs for every token, so keep it cheap."""

    def opening(self) -> str:
        """Returns the text that goes with the headers, which precede `Accepted` when the model is slow to load."""
        return ""

    def closing(self) -> str:
        return ""

    @abstractmethod
    def heartbeat(self) -> str:
        """Returns a frame that adds nothing. It is no comment, since clients drop those before their watchdogs look."""

    def failure(self, error: LlamaserveError) -> str:
        return sse(openai_error(error))

    def fails_in_stream(self, error: LlamaserveError) -> bool:
        """Returns whether this error belongs in the stream even while a status could still carry it."""
        return False


class Writer(Framing[Event]):
    """Writes one reply in one dialect, streamed or plain."""

    def __init__(self) -> None:
        self.reply = Reply()  # all of a plain reply, or a stream's events so far

    def frames(self, event: Event) -> str:
        self.reply.add(event)
        return self.event_frames(event)

    @abstractmethod
    def event_frames(self, event: Event) -> str:
        """Returns the text to stream for an event, after `reply` has taken it."""

    @abstractmethod
    def plain_reply(self) -> Json | list[Json]:
        """Returns the body of a reply that is not streamed."""


class BlockWriter(Writer):
    """Streams a reply as a series of blocks that each start, grow and end, as Responses and Messages do."""

    _open_block: Block | None = None

    @abstractmethod
    def block_started(self, block: Block) -> str: ...

    @abstractmethod
    def block_grew(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def block_ended(self, block: Block) -> str: ...

    def block_frames(self, event: Event) -> str:
        """Returns the frames for the blocks that an event ends, starts or grows."""
        if not isinstance(event, Delta | Finished):
            return ""
        before = self._open_block
        block = self._open_block = None if isinstance(event, Finished) else self.reply.choices[0].blocks[-1]
        frames = ""
        if before and before is not block:
            frames += self.block_ended(before)
        if block and before is not block:
            frames += self.block_started(replace(block, pieces=[]))
        if block and isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta):
            frames += self.block_grew(block, event.text)
        return frames


async def respond(service: Service, request: TextRequest, writer: Writer, stream: bool) -> Result:
    """Runs the request, and returns its stream or its plain reply."""
    events = service.generate(request)
    limit = service.settings.max_reply
    if stream:
        return Stream(events, writer)
    async with aclosing(events):
        writer.reply = await fold(events, limit)
    if writer.reply.size < _SMALL_REPLY and len(writer.reply.choices) == 1:
        return json_response(writer.plain_reply())
    return await asyncio.to_thread(lambda: large_response(writer.plain_reply(), limit, too_large(limit)))


class Stream(Generic[Item]):
    """A streamed response. Its headers wait for the first event or heartbeat, so an early error has a real status."""

    def __init__(
        self, events: AsyncGenerator[Item, None], writer: Framing[Item], interval: float = HEARTBEAT_SECONDS
    ) -> None:
        self._events = events
        self._writer = writer
        self._interval = interval
        self._headers_sent = False
        self._last_write = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeats = asyncio.create_task(self._send_heartbeats(send))
        try:
            await self._send_events(send)
            last = self._writer.closing()
        except Exception as raised:
            error = client_error(raised)
            if not (self._headers_sent or self._writer.fails_in_stream(error)):
                raise error from None
            await self._send_headers_once(send)
            last = self._writer.failure(error)
        finally:
            heartbeats.cancel()
        await send({"type": "http.response.body", "body": last.encode()})

    async def _send_events(self, send: Send) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                await self._send_headers_once(send)
                await self._write(send, self._writer.frames(event))

    async def _send_heartbeats(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._interval - monotonic())
            if monotonic() >= self._last_write + self._interval:
                await self._send_headers_once(send)
                await self._write(send, self._writer.heartbeat())

    async def _send_headers_once(self, send: Send) -> None:
        if self._headers_sent:
            return
        self._headers_sent = True
        headers = [
            (b"content-type", self._writer.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, self._writer.opening())

    async def _write(self, send: Send, text: str) -> None:
        if text:
            self._last_write = monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
