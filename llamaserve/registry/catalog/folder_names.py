"""Names the GGUFs that are found in folders, and remembers the names, so that no new file can take one over."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llamaserve.core.files import atomic_write
from llamaserve.core.text import one_line
from llamaserve.registry.gguf_file import model_stem


class _Remembered(BaseModel):
    version: Literal[1] = 1
    names: dict[str, str] = {}  # by printable path


class FolderNames:
    def __init__(self, cache_dir: Path) -> None:
        self._file = cache_dir / "folder-names.json"
        self._names: dict[str, str] = {}

    def assign(self, paths: Collection[Path], taken: Iterable[str]) -> dict[Path, str]:
        """A file's stem, or else its folder and stem, or else its whole path."""
        if not paths:
            return {}
        with suppress(OSError, ValueError):
            self._names |= _Remembered.model_validate_json(self._file.read_bytes()).names
        used, names = set(taken), {}
        for path in sorted(paths, key=lambda path: _spelled(path) not in self._names):
            stem = model_stem(path.name)
            choices = self._names.get(_spelled(path)), one_line(stem), one_line(f"{path.parent.name}/{stem}")
            if name := next((name for name in (*choices, _spelled(path)) if name and name not in used), None):
                names[path] = name
                used.add(name)
        if new := {key: name for path, name in names.items() if (key := _spelled(path)) not in self._names}:
            self._remember(new)
        return {path: names[path] for path in paths if path in names}

    def _remember(self, new: dict[str, str]) -> None:
        # A folder that is missing may be on a drive that comes back.
        kept = (path for path in self._names if os.path.exists(path) or not os.path.exists(os.path.dirname(path)))  # noqa: PTH110, PTH120
        self._names = {path: self._names[path] for path in kept} | new
        with suppress(OSError):  # they then last for as long as this process
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(_Remembered(names=self._names).model_dump_json(indent=1).encode())


def _spelled(path: Path) -> str:
    return one_line(path.as_posix())
