"""One budget for all large request bodies, each from its first bytes until its reply has ended."""

import asyncio

from llamaserve.core.errors import QueueFull

_PATIENCE_SECONDS = 30


class BodyBudget:
    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self.freed = asyncio.Event()


class BodyShare:
    """What one request holds of the budget."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self.size = 0

    async def take(self, size: int) -> None:
        """Only the first call counts. A request that waited for more while it held some could wait for ever."""
        budget, size = self._budget, min(size, self._budget.size)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while not self.size and budget.free < size:
                    await budget.freed.wait()
        except TimeoutError:
            raise QueueFull(
                f"Other large requests hold the {budget.size} bytes that bodies may take at once (max_bodies). "
                "Try again shortly, or start the server with a higher LLAMASERVE_MAX_BODIES."
            ) from None
        if not self.size:
            self.size, budget.free = size, budget.free - size

    def shrink(self, size: int) -> None:
        if size < self.size:
            self.size, self._budget.free = size, self._budget.free + self.size - size
            freed, self._budget.freed = self._budget.freed, asyncio.Event()
            freed.set()
