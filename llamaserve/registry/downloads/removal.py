"""Deletes a model's files: those that llamaserve created and that nothing else uses."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamaserve.core.files import parts_of
from llamaserve.registry.downloads.pulled_list import Contents


@dataclass(frozen=True)
class Removal:
    freed: int  # bytes
    kept: bool  # whether some files stay, being the user's or another model's


def remove_model(contents: Contents, repo: str) -> Removal:
    removed = contents.models.pop(repo)
    files = removed.files
    shared = {path for record in contents.models.values() for path in record.files}
    to_delete = {path for path in files - shared if contents.is_ours(path)}
    hub_repos = {folder for path in files for folder in path.parents if folder.name.startswith("models--")}
    # Another program may have linked a later commit of the repo to a file that we downloaded.
    links = (link for folder in hub_repos for link in folder.glob("snapshots/**/*") if link.is_symlink())
    to_delete -= {link.resolve() for link in links if link not in to_delete}

    # The weights go first. Windows refuses to delete them while they are loaded, and the model must then stay whole.
    weights = {part.resolve() for part in parts_of(removed.gguf)} if removed.gguf else set()
    freed = sum(map(_delete, sorted(to_delete, key=lambda path: path not in weights)))
    for path in files - shared:
        contents.ours.pop(path, None)
    for folder in hub_repos:
        _tidy(folder)
    return Removal(freed, kept=any(path.exists() for path in files))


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
