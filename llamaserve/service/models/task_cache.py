import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class TaskCache(Generic[Value]):
    """One value a model, made once in the background however many ask, and again when its inputs change."""

    def __init__(self, is_final: Callable[[Value], bool] = lambda _: True) -> None:
        self._is_final = is_final
        self._entries: dict[str, tuple[object, asyncio.Future[Value]]] = {}

    def get(self, name: str, inputs: object, make: Callable[[], Awaitable[Value]]) -> asyncio.Future[Value]:
        """The task is shared, so shield it to await it. One that failed, or is not final, is tried again."""
        known_inputs, task = self._entries.get(name, (None, None))
        if (
            task is None
            or known_inputs != inputs
            or has_failed(task)
            or (task.done() and not self._is_final(task.result()))
        ):
            task = asyncio.ensure_future(make())
            task.add_done_callback(has_failed)  # marks an error as seen, in case all who asked have left
            self._entries[name] = inputs, task
        return task

    def keep(self, names: Container[str]) -> None:
        self._entries = {name: entry for name, entry in self._entries.items() if name in names}


def has_failed(task: asyncio.Future[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
