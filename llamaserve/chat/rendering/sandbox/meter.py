"""The time and memory that one rendering may use. Only its own thread's time and its own values count."""

import sys
import time
from collections.abc import ItemsView, KeysView, ValuesView
from types import BuiltinMethodType, FunctionType, NoneType
from typing import Any

from jinja2 import Undefined
from jinja2.runtime import Macro
from jinja2.utils import Namespace

from llamaserve.core.errors import LimitExceeded

# Each bound has a base, and grows with the conversation.
BASE_SECONDS, MOST_SECONDS, SIZE_PER_SECOND = 1, 30, 25_000  # some honest templates are quadratic
BASE_SIZE, SIZE_FACTOR = 2**20, 8
BASE_MEMORY, MEMORY_FACTOR = 2**27, 32
MOST_DEPTH = 200
MOST_BITS = 1024
ITEM_SIZE = 16  # what an item of a list or a dict counts for, beside its text

_ITEM_BYTES = 80  # of memory, for a small value in a list
_COLLECTIONS = (list, tuple, set, range, ItemsView, KeysView, ValuesView)
_ATOMS = (int, float, NoneType, Undefined, Macro, BuiltinMethodType, FunctionType)


class TemplateTooCostly(LimitExceeded):
    def __init__(self, what: str) -> None:
        super().__init__(f"The chat template was stopped because it {what}.")


class Meter:
    def __init__(self, inputs: object) -> None:
        size = _weigh(inputs, limit=2**62)
        self._most_size = BASE_SIZE + SIZE_FACTOR * size
        self._most_memory = BASE_MEMORY + MEMORY_FACTOR * size
        self._most_seconds = min(BASE_SECONDS + size / SIZE_PER_SECOND, MOST_SECONDS)
        self._deadline = time.thread_time() + self._most_seconds
        self._made: dict[int, object] = {0: object()}  # by id; the first shows how a dropped value looks
        self._new_bytes = 0

    def allow(self, size: int) -> None:
        if size > self._most_size:
            raise TemplateTooCostly(f"makes a value of more than {self._most_size} characters")

    def spend(self, size: int = 0) -> None:
        """Counts one step, which reads a value of this size or is about to make one."""
        self.allow(size)
        if time.thread_time() > self._deadline:
            raise TemplateTooCostly(f"ran for more than {self._most_seconds:.0f} s")

    def made(self, value: Any) -> Any:
        """Counts a new value, without looking inside it."""
        if isinstance(value, int) and value.bit_length() > MOST_BITS:
            raise TemplateTooCostly(f"makes a number of more than {MOST_BITS} bits")
        self.spend(len(value) if isinstance(value, (str, list, tuple)) else 0)
        if id(own := value._Namespace__attrs if type(value) is Namespace else value) not in self._made:
            self._made[id(own)] = own
            self._new_bytes += _memory(own)
        if self._new_bytes > self._most_memory // 4:
            self._count_what_is_held()
        return value

    def weigh(self, value: object) -> int:
        """Counts a value that is about to be printed, compared or hashed, and returns its whole size."""
        self.spend(size := len(value) if isinstance(value, str) else _weigh(value, self._most_size))
        return size

    def _count_what_is_held(self) -> None:
        references = dict(zip(self._made, map(sys.getrefcount, self._made.values()), strict=True))
        self._made = {key: value for key, value in self._made.items() if not key or references[key] > references[0]}
        self._new_bytes = 0
        if sum(map(_memory, self._made.values())) > self._most_memory:
            raise TemplateTooCostly(f"took more than {self._most_memory >> 20} MiB of memory")


def _memory(value: object) -> int:
    return sys.getsizeof(value) + _ITEM_BYTES * (1 + len(value) if isinstance(value, (list, tuple)) else 1)


def _weigh(value: object, limit: int) -> int:
    """The size with every shared part counted each time, as printing would. Gives up past `limit`."""
    size, level = 0, [value]
    for _ in range(MOST_DEPTH):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            else:
                children = _children(item)
                size += ITEM_SIZE * len(children)
                if size > limit:
                    return size
                below += children
        if not below:
            return size
        level = below
    raise TemplateTooCostly(f"uses a value that is nested more than {MOST_DEPTH} deep")


def _children(value: object) -> Any:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, _ATOMS):
        return ()
    if isinstance(value, Namespace):
        return [value._Namespace__attrs]
    if isinstance(value, _COLLECTIONS):
        return value
    raise TypeError(f"a {type(value).__name__} can't be used as data")
