"""A cache of values that background tasks compute."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class TaskCache(Generic[Value]):
    """Keeps one value for each model name. All who ask share one task, which runs again when its inputs change."""

    def __init__(self, is_final: Callable[[Value], bool] = lambda _: True) -> None:
        self._is_final = is_final
        self._entries: dict[str, tuple[object, asyncio.Future[Value]]] = {}

    def get(self, name: str, inputs: object, make: Callable[[], Awaitable[Value]]) -> asyncio.Future[Value]:
        """Returns the task that computes the value. It is shared, so shield it to await it."""
        known_inputs, task = self._entries.get(name, (None, None))
        if task is None or known_inputs != inputs or self._needs_retry(task):
            task = asyncio.ensure_future(make())
            task.add_done_callback(has_result)  # marks an error as seen, in case all who asked have left
            self._entries[name] = inputs, task
        return task

    def keep_only(self, names: Container[str]) -> None:
        self._entries = {name: entry for name, entry in self._entries.items() if name in names}

    def _needs_retry(self, task: asyncio.Future[Value]) -> bool:
        return task.done() and not (has_result(task) and self._is_final(task.result()))


def has_result(task: asyncio.Future[Any]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
