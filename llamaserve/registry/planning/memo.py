"""Keeps the answers of dry loads, in memory and on disk, for as long as the file and the engine stay the same."""

import hashlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from llamaserve.core.files import parts_of
from llamaserve.registry.planning.hardware import engine_libraries

FORMAT_VERSION = 2
_MOST_IN_MEMORY = 256

Answer = TypeVar("Answer")
logger = logging.getLogger(__name__)


class DryLoadMemo(Generic[Answer]):
    def __init__(self, folder: Path, kind: type[Answer]) -> None:
        self._folder = folder / f"v{FORMAT_VERSION}"
        self._json = TypeAdapter(kind)
        self._engine = list(map(_identity, engine_libraries()))
        self._recent: dict[str, Answer] = {}
        self._asking: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def get(self, model: Path, question: object, ask: Callable[[], Answer]) -> Answer:
        facts = (self._engine, list(map(_identity, parts_of(model))), question)
        key = hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        with self._asking.setdefault(key, threading.Lock()):  # callers with one question share one child
            if (answer := self._recent.get(key) or self._read(key)) is None:
                answer = ask()
                self._write(key, answer)
            if len(self._recent) >= _MOST_IN_MEMORY:
                self._recent.clear()
            self._recent[key] = answer
        return answer

    def _read(self, key: str) -> Answer | None:
        with suppress(OSError, ValueError):
            return self._json.validate_json((self._folder / f"{key}.json").read_bytes())
        return None

    def _write(self, key: str, answer: Answer) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                draft = Path(scratch, "draft")
                draft.write_bytes(self._json.dump_json(answer, exclude_unset=True))
                draft.replace(self._folder / f"{key}.json")
        except OSError as error:
            logger.warning("Can't keep a model's description in %s: %s", self._folder, error)


def _identity(path: Path) -> tuple[object, ...]:
    with suppress(OSError):
        stat = path.stat()
        return os.path.realpath(path), stat.st_ino, stat.st_size, stat.st_mtime_ns
    return (str(path),)
