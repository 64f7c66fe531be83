"""Names the files of a model, tells when a file has changed, and writes a file safely."""

import logging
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

log = logging.getLogger(__name__)

_unwritable_folders: set[Path] = set()
_BUSY_SECONDS = 5 if sys.platform == "win32" else 0
PART_SUFFIX = re.compile(r"-\d{5}-of-(?!00000)(\d{5})\.gguf\Z")


class FileVersion(NamedTuple):
    """The facts about a file that change when it is edited or replaced."""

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
    projector: "ModelFiles | None" = None  # the vision encoder
    draft: "ModelFiles | None" = None  # a draft model, or an MTP head in a file of its own
    adapters: "tuple[ModelFiles, ...]" = ()

    @classmethod
    def of(cls, path: Path, projector: Path | None = None, draft: Path | None = None) -> Self:
        parts = tuple(parts_of(path))
        versions = tuple(map(file_version, parts))
        return cls(parts, versions, cls.of(projector) if projector else None, cls.of(draft) if draft else None)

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
        """Returns a value that is equal for the same files by any path. Adapters share a worker, so don't count."""
        companions = (each.identity() if each else None for each in (self.projector, self.draft))
        return tuple(map(os.path.realpath, self.weights)), self.versions, *companions

    def overwritten(self) -> Path | None:
        """Returns a mapped file that was changed in place. One that was replaced stays whole for its reader."""
        for path, then in zip(self.weights, self.versions, strict=True):
            now = file_version(path)
            if then and now and now != then and now.inode == then.inode:
                return path
        return self.draft.overwritten() if self.draft else None


def parts_of(path: Path) -> list[Path]:
    """Returns every part of a split GGUF, given any of them. Any other file is its own only part."""
    split = PART_SUFFIX.search(path.name)
    if not split:
        return [path]
    stem, count = path.name[: split.start()], split[1]
    return [path.with_name(f"{stem}-{part:05}-of-{count}.gguf") for part in range(1, int(count) + 1)]


@contextmanager
def atomic_write(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a file that replaces `path` in one step when the block ends. Only a kill leaves a `.part` file."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def warn_unwritable(cache_dir: Path, reason: str) -> None:
    """Logs that the cache folder can't be written, once for a folder, whichever cache finds it out."""
    if cache_dir not in _unwritable_folders:
        _unwritable_folders.add(cache_dir)
        log.warning(
            "The cache folder %s can't be written (%s), so models are served without its caches, which is slower. "
            "Make room there, check its permissions, or set LLAMASERVE_CACHE_DIR to another folder.",
            cache_dir,
            reason,
        )


def _replace(source: Path, target: Path) -> None:
    """Renames a file. It retries on Windows, which refuses while a reader or a virus scanner has either open."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.01)
    source.replace(target)
