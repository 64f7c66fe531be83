"""Holds a request's events until its client reads them, so that no client's pace reaches the engine."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from llamaserve.core.errors import LimitExceeded
from llamaserve.core.events import ArgumentsDelta, Event, Logprobs, ReasoningDelta, TextDelta

_OBJECT_BYTES = 128
_BURST = 2048  # events that one reader may catch up on before the others get a turn


class EventQueue:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()

    def put(self, event: Event) -> None:
        self._bytes += _size(event)
        if self._bytes > self._most_bytes:
            raise LimitExceeded(
                f"The client left more than {self._most_bytes} bytes of the reply unread, so the rest was dropped "
                "(max_unread). Read the stream as it comes, or start the server with a higher LLAMASERVE_MAX_UNREAD."
            )
        self._events.append(event)
        self._changed.set()

    async def read(self, writer: asyncio.Task[None]) -> AsyncIterator[Event]:
        """Every event in order, and then the writer's error, if it had one."""
        writer.add_done_callback(lambda _: self._changed.set())
        while True:
            for _ in range(min(len(self._events), _BURST)):
                event = self._events.popleft()
                self._bytes -= _size(event)
                yield event
            if self._events:
                await asyncio.sleep(0)
            elif writer.done():
                writer.result()
                return
            else:
                self._changed.clear()
                await self._changed.wait()


def _size(event: Event) -> int:
    if isinstance(event, TextDelta | ReasoningDelta | ArgumentsDelta):
        return _OBJECT_BYTES + len(event.text)
    if isinstance(event, Logprobs):
        return _OBJECT_BYTES * sum(2 + len(token.top) for token in event.tokens)
    return _OBJECT_BYTES
