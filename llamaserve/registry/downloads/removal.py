"""Deletes a model's files: those that llamaserve created, and that no other model or catalog entry uses."""

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.files import ModelFiles, file_version, parts_of
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.child import run_in_child
from llamaserve.registry.downloads.pulled_list import Contents
from llamaserve.registry.repo import canonical_repo

_MOST_NAMED = 20  # entries in one message


class ModelInUse(InvalidRequest):
    code = "model_in_use"

    def __init__(self, name: str, users: dict[str, str]) -> None:
        super().__init__(
            f"The files of {name} stay, since other entries use them: {list_users(users)}. "
            f'To delete them all the same, run `llamaserve rm --force {name}`, or send `"force": true`.',
            "model",
        )


@dataclass(frozen=True)
class Removal:
    freed: int  # bytes
    kept: bool  # whether some files stay, being the user's or another model's
    users: dict[str, str] = field(default_factory=dict)  # the entries that use those, each with its key


def files_to_delete(contents: Contents, repo: str) -> set[Path]:
    to_delete = set(filter(contents.is_ours, contents.models[repo].files - contents.files_of_others(repo)))
    # Another program may have linked a later commit of the repo to a file that we downloaded.
    folders = _hub_cache_folders(contents.models[repo].files)
    links = (link for folder in folders for link in folder.glob("snapshots/**/*") if link.is_symlink())
    linked = {link.resolve() for link in links if link not in to_delete}
    return to_delete - linked - {blob for blob in _shared_blobs(to_delete) if blob.resolve() in linked}


def _shared_blobs(files: set[Path]) -> list[Path]:
    """Returns the blobs that are links into the Hub's shared store, as earlier releases left any over 50 GB."""
    return [path for path in files if path.parent.name == "blobs" and path.is_symlink()]


def bytes_of(files: Iterable[Path]) -> int:
    """Returns the size of these files, without what links and folders among them hold."""
    plain = (file_version(path) for path in files if not path.is_symlink() and not path.is_dir())
    return sum(version.size for version in plain if version)


def remove_model(contents: Contents, repo: str) -> Removal:
    """Deletes the model's files, and takes it off the list."""
    to_delete = files_to_delete(contents, repo)
    removed = contents.models.pop(repo)
    # The weights go first. Windows refuses to delete them while they are loaded, and the model must then stay whole.
    weights = {part.resolve() for part in parts_of(removed.gguf)} if removed.gguf else set()
    shared = [blob.resolve() for blob in _shared_blobs(to_delete)]
    freed = sum(map(_delete, sorted(to_delete, key=lambda path: path not in weights)))
    if shared:
        freed += run_in_child("llamaserve.registry.downloads.xet:sweep_shared_blobs", shared)
    for path in removed.files - contents.files_of_others(repo):
        contents.ours.pop(path, None)
    for folder in _hub_cache_folders(removed.files):
        _remove_empty_folders(folder)
    contents.listings = {folder: files for folder, files in contents.listings.items() if folder.exists()}
    return Removal(freed, kept=any(path.exists() for path in removed.files))


def _hub_cache_folders(files: set[Path]) -> set[Path]:
    return {folder for path in files for folder in path.parents if folder.name.startswith("models--")}


def _delete(path: Path) -> int:
    """Deletes a file or a folder, and returns the bytes that this freed."""
    if path.is_dir() and not path.is_symlink():
        freed = sum(map(_delete, path.iterdir()))
        path.rmdir()
    else:
        freed = path.lstat().st_size
        path.unlink()
    return freed


def _remove_empty_folders(repo: Path) -> None:
    """Clears away what a removal left, since the Hub's tools take an empty snapshot or a stray branch for damage."""
    for folder in (*sorted(repo.glob("snapshots/**/"), reverse=True), repo / "blobs"):
        with suppress(OSError):
            folder.rmdir()
    if repo.is_dir() and [child.name for child in repo.iterdir()] == ["refs"]:
        shutil.rmtree(repo)


def key_that_uses(spec: ModelSpec, found: ModelFiles | None, repo: str | None, files: Collection[str]) -> str | None:
    """Returns the entry's first key that names `repo`, or leads to one of `files`, which are real paths.

    `found` is the entry's files on disk, with the projector and the head that it does not name.
    """
    sources = [(key, getattr(spec, key)) for key in ("hf", "path", "draft", "projector", "template")]
    sources += [("adapters", adapter.source) for adapter in spec.adapters]
    if found:
        on_disk = {"hf": found, "draft": found.draft, "projector": found.projector}
        sources += [(key, each.path) for key, each in on_disk.items() if each]
        sources += [("adapters", adapter.path) for adapter in found.adapters]
    for key, source in sources:
        if isinstance(source, Path):
            if any(os.path.realpath(path) in files for path in _files_at(source)):
                return key
        elif repo and source and canonical_repo(source) == repo:
            return key
    return None


def list_users(users: dict[str, str]) -> str:
    """Returns text such as "coder (`hf`), large (`draft`)"."""
    named = [f"{name} (`{key}`)" for name, key in users.items()]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return ", ".join(named[:_MOST_NAMED]) + more


def _files_at(path: Path) -> list[Path]:
    """Returns the files of a PEFT folder, or else the parts of a GGUF."""
    try:
        return list(path.iterdir())
    except (OSError, ValueError):
        return parts_of(path)
