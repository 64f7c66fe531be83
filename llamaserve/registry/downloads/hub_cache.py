"""Puts a repo's files in the Hub's own cache, and notes which of them were not there before.

The Hub's client starts a file again in each process. To resume after a kill, we fill the file's blob ourselves,
under the client's lock, and leave the linking to it.
"""

import hashlib
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported, http_get, repo_folder_name
from huggingface_hub.utils import XetFileData, build_hf_headers  # type: ignore[attr-defined]

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.units import format_size
from llamaserve.core.wire import ByteFraction
from llamaserve.registry.downloads.hub_errors import explain
from llamaserve.registry.downloads.pulled_list import PulledList, size_and_time
from llamaserve.registry.downloads.xet import append_from_xet, needs_xet
from llamaserve.registry.repo import HubUnavailable, RepoRef

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class _RemoteFile:
    name: str
    url: str
    size: int | None
    blob: Path  # where the Hub's cache keeps the content, under its checksum
    link: Path  # its name in the snapshot folder
    xet: XetFileData | None

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.llamaserve.incomplete")

    def bytes_on_disk(self) -> int:
        for path in (self.blob, self.partial, self.link):
            with suppress(FileNotFoundError):
                return path.stat().st_size
        return 0


class RepoSnapshot:
    """One commit of a repo in the Hub's cache, with the list of its files. Without a `commit`, it is the newest."""

    def __init__(self, ref: RepoRef, commit: str | None, pulled_list: PulledList) -> None:
        self.ref = ref
        self.pulled_list = pulled_list
        self.outage: str | None = None  # why the Hub gave no list
        self._revision = commit or ref.revision
        try:
            info = hf.model_info(ref.repo, revision=self._revision, timeout=TIMEOUT_SECONDS)
            commit = commit or info.sha or ""
        except Exception as error:  # the client's transport, and so its errors, change between versions
            self.outage = explain(ref, error)
            branch = _repo_folder(ref) / "refs" / ref.revision
            commit = commit or (branch.read_text().strip() if branch.exists() else ref.revision)
        self.folder = _safe_join(_repo_folder(ref) / "snapshots", commit)
        listing = pulled_list.read().listings.get(self.folder)
        if not self.outage:
            with pulled_list.edit() as contents:
                listing = contents.listings[self.folder] = [sibling.rfilename for sibling in info.siblings or ()]
        elif listing is None:
            with suppress(errors.CachedRepoTreeNotFoundError):  # the Hub's client may have kept the list
                listing = [file.path for file in hf.get_cached_repo_tree(ref.repo, revision=commit)]
        self.is_complete = listing is not None  # or else `files` has only those that the cache holds
        self.files = _files_under(self.folder) if listing is None else listing

    def absent_files(self) -> list[str]:
        """Returns the files that the Hub's client once asked for, and was told that the commit lacks."""
        return _files_under(_repo_folder(self.ref) / ".no_exist" / self.folder.name)

    def check_cached(self, names: Iterable[str]) -> None:
        """While the Hub is out of reach, raises unless the cache holds these files."""
        missing = [name for name in names if not (self.folder / name).exists()]
        if self.outage and missing:
            raise HubUnavailable(f"{self.outage} The Hub's cache holds the repo without {', '.join(missing[:5])}.")

    def fetch(self, names: list[str], on_progress: Callable[[float], None]) -> list[Path]:
        """Downloads those of the files that the cache lacks, and returns the paths of all."""
        self.check_cached(names)
        links = [_safe_join(self.folder, name) for name in names]
        wanted = [self._look_up(name) for name, link in zip(names, links, strict=True) if not link.exists()]
        with self.pulled_list.edit() as contents:
            contents.add_files(str(self.ref), *links, *(link.resolve() for link in links))
            for file in wanted:
                contents.add_files(str(self.ref), file.blob, file.partial)
                contents.ours[file.partial] = None
        total = sum(file.size or 0 for file in wanted)
        self._check_disk_space(wanted, total)
        for file in wanted:
            self._download(
                file, lambda: on_progress(ByteFraction.of(sum(map(_RemoteFile.bytes_on_disk, wanted)), total))
            )
        return links

    def _look_up(self, name: str) -> _RemoteFile:
        url = hf.hf_hub_url(self.ref.repo, name, revision=self.folder.name)
        metadata = hf.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
        blob = _safe_join(_repo_folder(self.ref) / "blobs", metadata.etag or "")
        return _RemoteFile(name, url, metadata.size, blob, self.folder / name, metadata.xet_file_data)

    def _check_disk_space(self, wanted: list[_RemoteFile], total: int) -> None:
        needed = total - sum(file.bytes_on_disk() for file in wanted)
        if needed <= 0:
            return
        wanted[0].blob.parent.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(wanted[0].blob.parent).free
        if needed > free:
            raise ModelUnavailable(
                f"{self.ref} needs {format_size(needed)} of disk space, and {constants.HF_HUB_CACHE} has "
                f"{format_size(free)}. Make room there, or set HF_HUB_CACHE to another folder."
            )

    def _download(self, file: _RemoteFile, on_write: Callable[[], None]) -> None:
        """Downloads one file, has the Hub's client link it, and marks what is new as ours."""
        repo, link = _repo_folder(self.ref), file.link
        with FileLock(repo.parent / ".locks" / repo.name / f"{file.blob.name}.lock"):
            is_new = not link.exists()
            if is_new and not file.blob.exists():
                _download_partial(file, on_write)
                # Where links can't be made, the client would copy the blob, which takes twice the space.
                destination = file.blob if are_symlinks_supported(repo) else link
                destination.parent.mkdir(parents=True, exist_ok=True)
                self._mark_as_ours(destination, file.partial)
                file.partial.replace(destination)
            had_blob = file.blob.exists()
        if Path(hf.hf_hub_download(self.ref.repo, file.name, revision=self._revision)) != link:
            raise ModelUnavailable(f"{self.ref.repo} changed during the download. Try again.")
        if is_new:
            self._mark_as_ours(link, link)
        if is_new and not had_blob and file.blob.exists():
            self._mark_as_ours(file.blob, file.blob)
        if not link.is_symlink() and self.pulled_list.read().is_ours(file.blob):
            file.blob.unlink()  # where links can't be made, the client has copied it

    def _mark_as_ours(self, path: Path, current_path: Path) -> None:
        with self.pulled_list.edit() as contents:
            contents.ours[path] = size_and_time(current_path)


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


class _ProgressFile(io.BufferedWriter):
    def __init__(self, path: Path, on_write: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._on_write = on_write

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self.flush()
        self._on_write()
        return written


def _download_partial(file: _RemoteFile, on_write: Callable[[], None]) -> None:
    """Completes the partial file. If a resumed one has the wrong checksum, it is downloaded again from the start."""
    file.blob.parent.mkdir(parents=True, exist_ok=True)
    resumed_bytes = file.bytes_on_disk()
    if resumed_bytes > (file.size or 0):
        file.partial.unlink()
    with _ProgressFile(file.partial, on_write) as out:
        on_write()
        if file.size and needs_xet(file.size):
            append_from_xet(file.name, file.xet, file.size, out)
        else:
            http_get(file.url, out, resume_size=out.tell(), headers=build_hf_headers(), expected_size=file.size)
        os.fsync(out.fileno())
    if not _has_right_checksum(file):
        file.partial.unlink()
        if not resumed_bytes:
            raise ModelUnavailable(f"{file.name} arrived damaged: its checksum is not the Hub's. Try again.")
        _download_partial(file, on_write)


def _has_right_checksum(file: _RemoteFile) -> bool:
    if not re.fullmatch("[0-9a-f]{64}", file.blob.name):  # only large files are named for their SHA-256
        return True
    with file.partial.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest() == file.blob.name


def _repo_folder(ref: RepoRef) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=ref.repo, repo_type="model")


def _safe_join(folder: Path, name: str) -> Path:
    """Returns `folder / name`, and refuses a name from the Hub that would lead out of the folder."""
    if any(part in ("", "..") for part in re.split(r"[/\\:]", name)):
        raise ModelUnavailable(f"The Hub gave {name!r} as a name, which can't be saved. Check HF_ENDPOINT.")
    return folder / name
