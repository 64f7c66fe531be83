"""Reads a document of any kind.

All but text is parsed in a child process with limits, since the file may be anyone's. What the child answers is kept
by the file's hash, since every turn of a conversation brings its files again.
"""

import asyncio
import copy
import hashlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

from cachetools import TLRUCache

from llamaserve.core.errors import InvalidRequest, LimitExceeded, RanOutOfMemory, TimedOut, WorkerDied
from llamaserve.core.text import one_line
from llamaserve.documents.document import Document
from llamaserve.documents.kinds import kind_of
from llamaserve.documents.parsing import MOST_MEMORY
from llamaserve.documents.text import read_text
from llamaserve.registry.child import run_in_child

log = logging.getLogger(__name__)

# These were chosen by hand.
_MOST_SECONDS = 60
_REFUSAL_SECONDS = 600  # how long one is kept, since a busy machine may have been its cause
_CACHED_CHARACTERS = 64_000_000
_ENTRY_CHARACTERS = 1000  # what an entry counts for beside its text

_Outcome = Document | tuple[str, ...] | InvalidRequest


class IsPicture(InvalidRequest):
    code = "is_picture"  # on which the chat page attaches it as one


class DocumentReader:
    def __init__(self, run_limited: Callable[[Callable[[], _Outcome]], Awaitable[_Outcome]]) -> None:
        """`run_limited` runs work that starts a child, as `ChildLimiter.run` does."""
        self._run_limited = run_limited
        self._known: TLRUCache[object, _Outcome] = TLRUCache(_CACHED_CHARACTERS, _expiry, getsizeof=_size)
        self._parsing = asyncio.Lock()  # so that two requests with one new file parse it once

    async def read(self, data: bytes, encoding: str | None = None) -> Document:
        """Returns what the file says. `encoding` is that of a text file which is not Unicode."""
        kind = await asyncio.to_thread(kind_of, data)
        if kind == "picture":
            raise IsPicture("is a picture, not a document. Attach it as a picture.")
        if kind == "text":
            return await asyncio.to_thread(read_text, data, encoding)
        document: Document = await self._parse_once(f"parse_{kind}", data)
        return document

    async def render(self, pdf: bytes, numbers: tuple[int, ...]) -> tuple[str, ...]:
        """Returns a picture, as a data URL, of each of the numbered pages."""
        pictures: tuple[str, ...] = await self._parse_once("render_pdf", pdf, numbers)
        return pictures

    async def _parse_once(self, function: str, data: bytes, *arguments: object) -> Any:
        """Returns the result of a function in `parsing.py`, or raises its refusal. Both are remembered."""
        key = function, await asyncio.to_thread(lambda: hashlib.sha256(data).digest()), arguments
        outcome = self._known.get(key)
        if outcome is None:
            async with self._parsing:
                outcome = self._known.get(key)
                if outcome is None:
                    outcome = await self._run_limited(lambda: _parse(function, data, *arguments))
                    if _size(outcome) <= _CACHED_CHARACTERS:
                        self._known[key] = outcome
        if isinstance(outcome, InvalidRequest):
            raise copy.copy(outcome)  # the kept one must not gather tracebacks, which hold requests
        return outcome


def _parse(function: str, *arguments: object) -> _Outcome:
    """Runs a function of `parsing.py` in a child. A refusal is returned, not raised."""
    fix = "Attach a part of it, or its text."
    try:
        target = f"llamaserve.documents.parsing:{function}"
        outcome: _Outcome = run_in_child(target, *arguments, timeout=_MOST_SECONDS, most_memory=MOST_MEMORY)
    except InvalidRequest as error:
        return copy.copy(error)
    except TimedOut:
        return LimitExceeded(f"takes more than {_MOST_SECONDS} s to read. {fix}")
    except RanOutOfMemory:
        return LimitExceeded(f"takes more than {MOST_MEMORY >> 30} GiB of memory to read. {fix}")
    except WorkerDied as error:
        log.warning("A document's parser failed. %s", one_line(error.message))
        return InvalidRequest(f"is damaged, or takes too much memory to read. {fix}")
    return outcome


def _expiry(_key: object, outcome: _Outcome, now: float) -> float:
    return now + _REFUSAL_SECONDS if isinstance(outcome, InvalidRequest) else math.inf


def _size(outcome: _Outcome) -> int:
    if isinstance(outcome, InvalidRequest):
        return _ENTRY_CHARACTERS
    return _ENTRY_CHARACTERS + sum(map(len, outcome.pages if isinstance(outcome, Document) else outcome))
