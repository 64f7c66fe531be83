"""Keeps work that may block for long off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Threads:
    """Runs a few calls of one kind at a time, so that slow work of one kind can't hold up another.

    Unlike an executor's threads these are daemons: a download in progress does not delay the exit.
    """

    def __init__(self, most: int) -> None:
        self._free = asyncio.Semaphore(most)

    async def run(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        outcome: Future[Result] = Future()

        def work() -> None:
            try:
                outcome.set_result(function(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        await self._free.acquire()
        done = asyncio.wrap_future(outcome)
        # A thread can't be cancelled, so it keeps its place until it ends, even when its caller has left.
        done.add_done_callback(self._release)
        threading.Thread(target=work, daemon=True).start()
        return await asyncio.shield(done)

    def _release(self, done: asyncio.Future[Result]) -> None:
        done.exception()  # marks it as seen
        self._free.release()
