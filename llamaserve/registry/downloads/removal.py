"""Deletes a model's files: those that llamaserve created and that nothing else uses."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.files import parts_of
from llamaserve.registry.downloads.pulled_list import Contents


@dataclass(frozen=True)
class Removal:
    freed: int  # bytes
    kept: bool  # whether some files stay, being the user's or another model's
    users: dict[str, str] = field(default_factory=dict)  # the entries that use those, each with its key


def files_to_delete(contents: Contents, repo: str) -> set[Path]:
    to_delete = {path for path in _unshared_files(contents, repo) if contents.is_ours(path)}
    # Another program may have linked a later commit of the repo to a file that we downloaded.
    folders = _hub_repos(contents.models[repo].files)
    links = (link for folder in folders for link in folder.glob("snapshots/**/*") if link.is_symlink())
    return to_delete - {link.resolve() for link in links if link not in to_delete}


def remove_model(contents: Contents, repo: str) -> Removal:
    to_delete, unshared = files_to_delete(contents, repo), _unshared_files(contents, repo)
    removed = contents.models.pop(repo)
    # The weights go first. Windows refuses to delete them while they are loaded, and the model must then stay whole.
    weights = {part.resolve() for part in parts_of(removed.gguf)} if removed.gguf else set()
    freed = sum(map(_delete, sorted(to_delete, key=lambda path: path not in weights)))
    for path in unshared:
        contents.ours.pop(path, None)
    for folder in _hub_repos(removed.files):
        _tidy(folder)
    contents.listings = {folder: files for folder, files in contents.listings.items() if folder.exists()}
    return Removal(freed, kept=any(path.exists() for path in removed.files))


def _unshared_files(contents: Contents, repo: str) -> set[Path]:
    shared = {path for name, record in contents.models.items() if name != repo for path in record.files}
    return contents.models[repo].files - shared


def _hub_repos(files: set[Path]) -> set[Path]:
    return {folder for path in files for folder in path.parents if folder.name.startswith("models--")}


def _delete(path: Path) -> int:
    if path.is_dir() and not path.is_symlink():
        freed = sum(map(_delete, path.iterdir()))
        path.rmdir()
    else:
        freed = path.lstat().st_size
        path.unlink()
    return freed


def _tidy(repo: Path) -> None:
    """The Hub's tools take an empty snapshot, or a branch without its commit, for damage."""
    for folder in (*sorted(repo.glob("snapshots/**/"), reverse=True), repo / "blobs"):
        with suppress(OSError):
            folder.rmdir()
    if repo.is_dir() and [child.name for child in repo.iterdir()] == ["refs"]:
        shutil.rmtree(repo)
