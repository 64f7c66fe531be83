"""Puts a repo's files in the Hub's own cache, and notes which of them were not there before.

The Hub's client starts a file again in each process. To resume after a kill, we fill the file's blob ourselves,
under the client's lock, and leave the linking to it.
"""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import constants, errors, get_cached_repo_tree, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported, http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.units import format_size
from llamaserve.core.wire import ByteFraction
from llamaserve.registry.downloads.pulled_list import PulledList, identity
from llamaserve.registry.repo import RepoRef

TIMEOUT = 30


@dataclass(frozen=True)
class _Wanted:
    name: str
    url: str
    size: int | None
    blob: Path
    link: Path

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.llamaserve.incomplete")

    def bytes_held(self) -> int:
        for path in (self.blob, self.partial, self.link):
            with suppress(FileNotFoundError):
                return path.stat().st_size
        return 0


class RepoSnapshot:
    """One commit of a repo."""

    def __init__(self, ref: RepoRef, commit: str, pulled_list: PulledList, *, is_pinned: bool = False) -> None:
        """A pinned snapshot is fetched by its commit, wherever the branch has gone since."""
        self.ref = ref
        self._revision = commit if is_pinned else ref.revision
        self.folder = _inside(_repo_folder(ref) / "snapshots", commit)
        self._pulled_list = pulled_list

    def cached_files(self) -> list[str]:
        return _files_under(self.folder)

    def absent_files(self) -> list[str]:
        """Returns the files that the Hub's client once asked for, and was told that the commit lacks."""
        return _files_under(_repo_folder(self.ref) / ".no_exist" / self.folder.name)

    def known_listing(self) -> list[str] | None:
        """Returns all the commit's files, if we or the Hub's client have kept the list."""
        if listing := self._pulled_list.read().listings.get(self.folder):
            return listing
        try:
            return [file.path for file in get_cached_repo_tree(self.ref.repo, revision=self.folder.name)]
        except errors.CachedRepoTreeNotFoundError:
            return None

    def keep_listing(self, files: list[str]) -> None:
        with self._pulled_list.edit() as contents:
            contents.listings[self.folder] = files

    def fetch(self, names: list[str], on_progress: Callable[[float], None]) -> list[Path]:
        links = [_inside(self.folder, name) for name in names]
        wanted = [self._look_up(name) for name, link in zip(names, links, strict=True) if not link.exists()]
        with self._pulled_list.edit() as contents:
            contents.use(str(self.ref), *links, *(link.resolve() for link in links))
            for file in wanted:
                contents.use(str(self.ref), file.blob, file.partial)
                contents.ours[file.partial] = None
        total = sum(file.size or 0 for file in wanted)
        self._check_room(wanted, total)
        for file in wanted:
            self._download(file, lambda: on_progress(ByteFraction.of(sum(map(_Wanted.bytes_held, wanted)), total)))
        return links

    def _look_up(self, name: str) -> _Wanted:
        url = hf_hub_url(self.ref.repo, name, revision=self.folder.name)
        metadata = get_hf_file_metadata(url, timeout=TIMEOUT)
        blob = _inside(_repo_folder(self.ref) / "blobs", metadata.etag or "")
        return _Wanted(name, url, metadata.size, blob, self.folder / name)

    def _check_room(self, wanted: list[_Wanted], total: int) -> None:
        if (needed := total - sum(file.bytes_held() for file in wanted)) > 0:
            wanted[0].blob.parent.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(wanted[0].blob.parent).free):
                raise ModelUnavailable(
                    f"{self.ref} needs {format_size(needed)} of disk space, and {constants.HF_HUB_CACHE} has "
                    f"{format_size(free)}. Make room there, or set HF_HUB_CACHE to another folder."
                )

    def _download(self, file: _Wanted, on_write: Callable[[], None]) -> None:
        repo, link = _repo_folder(self.ref), file.link
        with FileLock(repo.parent / ".locks" / repo.name / f"{file.blob.name}.lock"):
            is_new = not link.exists()
            # Past this size the Hub offers only its Xet transfer, which the client then runs below.
            if is_new and not file.blob.exists() and (file.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                _fill(file, on_write)
                # Where links can't be made, the client would copy the blob, which takes twice the room.
                home = file.blob if are_symlinks_supported(repo) else link
                home.parent.mkdir(parents=True, exist_ok=True)
                self._claim(home, file.partial)
                file.partial.replace(home)
            had_blob = file.blob.exists()
        if Path(hf_hub_download(self.ref.repo, file.name, revision=self._revision)) != link:
            raise ModelUnavailable(f"{self.ref.repo} changed during the download. Try again.")
        if is_new:
            self._claim(link, link)
        if is_new and not had_blob and file.blob.exists():
            self._claim(file.blob, file.blob)
        if not link.is_symlink() and self._pulled_list.read().is_ours(file.blob):
            file.blob.unlink()  # where links can't be made, the client has copied it

    def _claim(self, path: Path, now_at: Path) -> None:
        with self._pulled_list.edit() as contents:
            contents.ours[path] = identity(now_at)


def cached_commit(ref: RepoRef) -> str:
    """Returns the commit that the Hub's cache last saw the revision at."""
    branch = _repo_folder(ref) / "refs" / ref.revision
    return branch.read_text().strip() if branch.exists() else ref.revision


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class _WatchedFile(io.BufferedWriter):
    def __init__(self, path: Path, on_write: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._on_write = on_write

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self.flush()
        self._on_write()
        return written


def _fill(file: _Wanted, on_write: Callable[[], None]) -> None:
    """Makes the partial file whole and right. What an earlier run left is trusted only if the result checks out."""
    file.blob.parent.mkdir(parents=True, exist_ok=True)
    held = file.bytes_held()
    if held > (file.size or 0):
        file.partial.unlink()
    with _WatchedFile(file.partial, on_write) as out:
        on_write()
        http_get(file.url, out, resume_size=out.tell(), headers=build_hf_headers(), expected_size=file.size)
        os.fsync(out.fileno())
    if not _is_intact(file):
        file.partial.unlink()
        if not held:
            raise ModelUnavailable(f"{file.name} arrived damaged: its checksum is not the Hub's. Try again.")
        _fill(file, on_write)


def _is_intact(file: _Wanted) -> bool:
    if not re.fullmatch("[0-9a-f]{64}", file.blob.name):  # only large files are named for their SHA-256
        return True
    with file.partial.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest() == file.blob.name


def _repo_folder(ref: RepoRef) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=ref.repo, repo_type="model")


def _inside(folder: Path, name: str) -> Path:
    if any(part in ("", "..") for part in re.split(r"[/\\:]", name)):
        raise ModelUnavailable(f"The Hub gave {name!r} as a name, which can't be saved. Check HF_ENDPOINT.")
    return folder / name
