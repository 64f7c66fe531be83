"""Sends a generation's events, streamed or folded, in the words of a dialect's `Writer`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic

from starlette.types import Receive, Scope, Send

from llamaserve.api.encoding import Json, json_response, sse
from llamaserve.api.http.errors import explained, openai_error
from llamaserve.api.http.route import Result
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Event
from llamaserve.service.reply import Reply, fold

HEARTBEAT_SECONDS = 10.0


class Writer(ABC):
    """One reply in one dialect. A stream is `opening`, each event's `frames`, then `closing` or `failure`."""

    media_type = "text/event-stream"

    @abstractmethod
    def whole(self, reply: Reply) -> Json | list[Json]:
        """The plain reply."""

    @abstractmethod
    def frames(self, event: Event) -> str:
        """Runs for every token, so keep it cheap."""

    def opening(self) -> str:
        """Goes with the headers, which precede `Accepted` when the model is slow to load."""
        return ""

    def closing(self) -> str:
        return ""

    def heartbeat(self) -> str:
        return ":\n\n"  # a bare comment, since Continue takes ": ping" for the end of its buffer

    def failure(self, error: LlamaserveError) -> str:
        return sse(openai_error(error))

    def fails_in_stream(self, error: LlamaserveError) -> bool:
        """Whether this error belongs in the stream even while a status could still carry it."""
        return False


async def respond(events: AsyncGenerator[Event, None], writer: Writer, stream: bool) -> Result:
    if stream:
        return Stream(events, writer)
    async with aclosing(events):
        return json_response(writer.whole(await fold(events)))


class Stream:
    """The headers wait for the first event or the first heartbeat, so that an early error has a real status."""

    def __init__(
        self, events: AsyncGenerator[Event, None], writer: Writer, interval: float = HEARTBEAT_SECONDS
    ) -> None:
        self._events = events
        self._writer = writer
        self._interval = interval
        self._opened = False
        self._last_write = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeats = asyncio.create_task(self._beat(send))
        try:
            await self._relay(send)
            last = self._writer.closing()
        except Exception as raised:
            error = explained(raised)
            if not (self._opened or self._writer.fails_in_stream(error)):
                raise error from None
            await self._open(send)
            last = self._writer.failure(error)
        finally:
            heartbeats.cancel()
        await send({"type": "http.response.body", "body": last.encode()})

    async def _relay(self, send: Send) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                if not self._opened:
                    await self._open(send)
                await self._write(send, self._writer.frames(event))

    async def _beat(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + self._interval - monotonic())
            if monotonic() >= self._last_write + self._interval:
                await self._open(send)
                await self._write(send, self._writer.heartbeat())

    async def _open(self, send: Send) -> None:
        if self._opened:
            return
        self._opened = True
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
