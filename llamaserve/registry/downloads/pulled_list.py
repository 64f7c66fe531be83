"""The list of what llamaserve downloaded or made, which is all that it ever deletes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import FileVersion, atomic_write, file_version, parts_of
from llamaserve.registry.convert import is_current
from llamaserve.registry.downloads.companions import Role


class Record(BaseModel):
    """What is known of one pulled model."""

    gguf: Path | None = None  # set last, once the model is whole
    converter: int | None = None  # the version of the converter that made it
    files: set[Path] = set()  # all that it uses, ours or not
    # By role, such as "projector": the file, or None if the repo has none. A role that is absent was not looked for.
    companions: dict[str, Path | None] = {}
    is_checked: bool = False  # whether its files were chosen from the list of all the repo's, and not from a cache

    @property
    def weights(self) -> Path | None:
        """Returns the GGUF, if all its parts are still on disk."""
        return if_present(self.gguf)

    @property
    def is_outdated(self) -> bool:
        """Returns whether today's converter would make a better GGUF than the one on disk."""
        return bool(self.converter and self.gguf and self.weights and not is_current(self.gguf, self.converter))

    def missing_roles(self, roles: Iterable[Role]) -> list[Role]:
        """Returns those of the roles whose file has gone, or was never looked for."""
        gone = {role for role, path in self.companions.items() if path and not path.exists()}
        return [role for role in roles if role in gone or not (role in self.companions or self.converter)]

    @property
    def commit(self) -> str | None:
        """Returns the commit that the GGUF was downloaded or converted from."""
        if not self.gguf:
            return None
        sources = self.files if self.converter else {self.gguf}
        commits = (folder.name for path in sources for folder in path.parents if folder.parent.name == "snapshots")
        # A converted file's name has the start of its commit.
        return next((commit for commit in commits if not self.converter or f"-{commit[:8]}-" in self.gguf.name), None)


class Contents(BaseModel):
    version: Literal[1, 2, 3] = 3  # 1 had no companions. 2 had no listings, so its records count as not checked.
    models: dict[str, Record] = {}  # by `hf` value
    listings: dict[Path, list[str]] = {}  # all the files of a commit, by its snapshot folder in the Hub's cache
    # The files that we created, with the size and time that tell them from a later file of the same name.
    # None stands for a name that only we use.
    ours: dict[Path, tuple[int, int] | None] = {}

    def add_files(self, model: str, *paths: Path) -> None:
        self.models.setdefault(model, Record()).files.update(paths)

    def set_weights(self, model: str, gguf: Path, *, is_checked: bool, converter: int | None = None) -> None:
        """Records the model's GGUF. The one that it replaces stays listed for `rm`, unless another model uses it."""
        record = self.models[model]
        if record.gguf and record.gguf != gguf:
            replaced = {path for part in parts_of(record.gguf) for path in (part, part.resolve())}
            record.files -= replaced & self.files_of_others(model)
        self.models[model] = Record(gguf=gguf, converter=converter, files=record.files, is_checked=is_checked)

    def files_of_others(self, model: str) -> set[Path]:
        return {path for name, record in self.models.items() if name != model for path in record.files}

    def is_ours(self, path: Path) -> bool:
        """Returns whether llamaserve created the file, and nothing has replaced it since."""
        return path in self.ours and os.path.lexists(path) and self.ours[path] in (None, size_and_time(path))


def if_present(path: Path | None) -> Path | None:
    """Returns the path, or None unless all parts of its file are on disk."""
    return path if path and all(map(file_version, parts_of(path))) else None


def size_and_time(path: Path) -> tuple[int, int] | None:
    """Returns what tells a file from a later one of its name. The inode is left out, so a cache can be moved."""
    version = file_version(path, follow_symlinks=False)
    return (version.size, version.modified_ns) if version else None


class PulledList:
    def __init__(self, cache_dir: Path) -> None:
        self.path = cache_dir / "models.json"
        self._last: tuple[FileVersion | None, Contents] = None, Contents()

    def read(self) -> Contents:
        """Returns the list. One that can't be read counts as empty, so that the user's own files are still served."""
        now = file_version(self.path)
        if now != self._last[0]:
            try:
                self._last = now, self._load()
            except ModelUnavailable:
                self._last = now, Contents()
            except OSError:  # on Windows, another process may be replacing it, so the next call tries again
                pass
        return self._last[1]

    def record(self, model: str) -> Record:
        return self.read().models.get(model, Record())

    def claim(self, model: str, *paths: Path) -> None:
        """Adds files to the model's, under names that only llamaserve uses. They need not exist yet."""
        with self.edit() as contents:
            contents.add_files(model, *paths)
            contents.ours |= dict.fromkeys(paths)

    @contextmanager
    def edit(self) -> Iterator[Contents]:
        """Yields the list under its lock, and then saves it. Readers see the old list or the new one, whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            contents = self._load()
            contents.version = 3
            yield contents
            with atomic_write(self.path) as file:
                file.write(contents.model_dump_json(indent=1).encode())
                file.flush()
                os.fsync(file.fileno())

    def _load(self) -> Contents:
        try:
            return Contents.model_validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return Contents()
        except ValidationError as error:
            newer = any(problem["loc"] == ("version",) for problem in error.errors())
            fix = "comes from a newer llamaserve. Upgrade" if newer else "is damaged. Delete it to start a new one"
            raise ModelUnavailable(f"The list of downloads, {self.path}, {fix}.") from None
