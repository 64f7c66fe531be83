"""Keeps the answers of dry loads, in memory and on disk, for as long as the file and the engine stay the same."""

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from llamaserve.core.errors import is_out_of_files
from llamaserve.core.files import ModelFiles, atomic_write, file_version, warn_unwritable
from llamaserve.core.machine.engine import engine_libraries

FORMAT_VERSION = 4
_MOST_IN_MEMORY = 256

Answer = TypeVar("Answer")


class DryLoadMemo(Generic[Answer]):
    def __init__(self, cache_dir: Path, kind: type[Answer]) -> None:
        self._folder = cache_dir / "dry-loads" / f"v{FORMAT_VERSION}"
        self._json = TypeAdapter(kind)
        self._recent: dict[str, Answer] = {}
        self._asking: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def find(self, files: ModelFiles, question: str) -> Answer | None:
        """Returns the kept answer to a question about these weights, if there is one."""
        key = _key(files, question)
        return self._recent.get(key) or self._read(key)

    def get(self, files: ModelFiles, question: str, ask: Callable[[], Answer]) -> Answer:
        """Returns the kept answer to a question about these weights. If there is none, it calls `ask` for one."""
        key = _key(files, question)
        with self._asking.setdefault(key, threading.Lock()):  # callers with one question share one child
            answer = self._recent.get(key) or self._read(key)
            if answer is None:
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
            with atomic_write(self._folder / f"{key}.json") as file:
                file.write(self._json.dump_json(answer, exclude_unset=True))
        except OSError as error:
            if not is_out_of_files(error):
                warn_unwritable(self._folder.parents[1], error.strerror or str(error))


def _key(files: ModelFiles, question: str) -> str:
    engine = [(os.path.realpath(path), file_version(path)) for path in engine_libraries()]
    facts = engine, list(map(os.path.realpath, files.weights)), files.versions, question
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
