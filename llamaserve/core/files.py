"""The files that make up one model, telling when a file has changed, and writing one safely."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

_BUSY_SECONDS = 5 if sys.platform == "win32" else 0
PART_SUFFIX = re.compile(r"-\d{5}-of-(?!00000)(\d{5})\.gguf\Z")


class FileVersion(NamedTuple):
    """Differs once the file has been edited or replaced."""

    size: int
    modified_ns: int
    inode: int


def file_version(path: Path, *, follow_symlinks: bool = True) -> FileVersion | None:
    try:
        status = path.stat(follow_symlinks=follow_symlinks)
    except (OSError, ValueError):
        return None
    return FileVersion(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True)
class ModelFiles:
    """A model's files as they were at one moment. Two are equal only if no file has changed between."""

    weights: tuple[Path, ...]  # every part of a split GGUF
    versions: tuple[FileVersion | None, ...]  # None for a file that is missing
    projector: "ModelFiles | None" = None  # the half of the model that sees
    draft: "ModelFiles | None" = None  # a draft model, or an MTP head in a file of its own
    adapters: "tuple[ModelFiles, ...]" = ()

    @classmethod
    def of(cls, path: Path, projector: Path | None = None, draft: Path | None = None) -> Self:
        parts = tuple(parts_of(path))
        seeing, drafting = (cls.of(each) if each else None for each in (projector, draft))
        return cls(parts, tuple(map(file_version, parts)), seeing, drafting)

    @property
    def path(self) -> Path:
        """The file that the engine is given."""
        return self.weights[0]

    @property
    def size(self) -> int:
        return sum(version.size for version in self.versions if version) + sum(each.size for each in self.companions)

    @property
    def companions(self) -> "list[ModelFiles]":
        return [each for each in (self.projector, self.draft, *self.adapters) if each]

    @property
    def modified(self) -> float:
        return max((version.modified_ns / 1e9 for version in self.versions if version), default=0)

    def identity(self) -> tuple[object, ...]:
        """The same for the same files, by whichever paths. Adapters are left out, since they share a worker."""
        companions = (each.identity() if each else None for each in (self.projector, self.draft))
        return tuple(map(os.path.realpath, self.weights)), self.versions, *companions

    def overwritten(self) -> Path | None:
        """A mapped file that was changed in place. One that was replaced by a new file stays whole for its reader."""
        for path, then in zip(self.weights, self.versions, strict=True):
            if then and (now := file_version(path)) and now != then and now.inode == then.inode:
                return path
        return self.draft.overwritten() if self.draft else None


def parts_of(path: Path) -> list[Path]:
    """Every part of a split GGUF, given any of them. Any other file is its own only part."""
    if not (split := PART_SUFFIX.search(path.name)):
        return [path]
    stem, count = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{part:05}-of-{count}.gguf") for part in range(1, int(count) + 1)]


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, whole. Only a kill leaves the `.part` file behind."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while any process has either file open, as a reader or a virus scanner briefly does."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.01)
    source.replace(target)
