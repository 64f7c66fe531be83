"""Finds the GGUFs in the catalog's `folders`, and gives each a name that lasts."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llamaserve.core.files import atomic_write
from llamaserve.core.text import one_line
from llamaserve.registry.gguf_file import first_part, kind_of, model_stem

_MAX_DEPTH = 5  # LM Studio needs 2, and the Hub's cache 4


def scan_folder(root: Path, watch: Callable[[Path], None] = lambda _: None) -> list[Path]:
    """Returns the models under `root`. It follows links, enters each folder once, and calls `watch` before it does."""
    watch(root)
    models = []
    visited = {os.path.realpath(root)}
    for parent, subfolders, files in os.walk(root, followlinks=True):
        here = Path(parent)
        is_deepest = len(here.relative_to(root).parts) >= _MAX_DEPTH
        candidates = [] if is_deepest else sorted(name for name in subfolders if not name.startswith("."))
        subfolders.clear()  # os.walk enters only those that are put back
        for name in candidates:
            real = os.path.realpath(here / name)
            if real not in visited:
                visited.add(real)
                subfolders.append(name)
                watch(here / name)
        models += [here / name for name in sorted(files) if _is_model(here / name)]
    return models


def _is_model(path: Path) -> bool:
    is_gguf = path.suffix.lower() == ".gguf" and not path.name.startswith(".")
    return is_gguf and path.name == first_part(path.name) and os.path.isfile(path) and kind_of(path) == "model"


class _StoredNames(BaseModel):
    version: Literal[1] = 1
    names: dict[str, str] = {}  # by printable path


class FolderNames:
    """Remembers the name of each file that was found in a folder, so that no new file can take one over."""

    def __init__(self, cache_dir: Path) -> None:
        self._file = cache_dir / "folder-names.json"
        self._names: dict[str, str] = {}

    def assign(self, paths: Collection[Path], taken: Iterable[str]) -> dict[Path, str]:
        """Gives each file the first that is free of its earlier name, its stem, `folder/stem` and its whole path."""
        if not paths:
            return {}
        with suppress(OSError, ValueError):
            self._names |= _StoredNames.model_validate_json(self._file.read_bytes()).names
        printable = {path: one_line(path.as_posix()) for path in paths}
        used = set(taken)
        names = {}
        for path in sorted(paths, key=lambda path: printable[path] not in self._names):  # known files choose first
            stem = one_line(model_stem(path.name))
            choices = self._names.get(printable[path]), stem, f"{one_line(path.parent.name)}/{stem}", printable[path]
            free = [name for name in choices if name and name not in used]
            if free:
                names[path] = free[0]
                used.add(free[0])
        new = {printable[path]: name for path, name in names.items() if printable[path] not in self._names}
        if new:
            self._store(new)
        return {path: names[path] for path in paths if path in names}

    def _store(self, new: dict[str, str]) -> None:
        """Saves the new names, and forgets deleted files. A missing folder may be on a drive that comes back."""
        kept = (path for path in self._names if os.path.exists(path) or not os.path.exists(os.path.dirname(path)))
        self._names = {path: self._names[path] for path in kept} | new
        with suppress(OSError):  # the names then last for as long as this process
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(_StoredNames(names=self._names).model_dump_json(indent=1).encode())
