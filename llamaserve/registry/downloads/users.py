"""Finds the entries of a catalog that use a download."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.files import ModelFiles, parts_of
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.repo import RepoRef

_MOST_NAMED = 20


class ModelInUse(InvalidRequest):
    code = "model_in_use"

    def __init__(self, name: str, users: dict[str, str]) -> None:
        super().__init__(
            f"The files of {name} stay, since other entries use them: {list_users(users)}. "
            f'To delete them all the same, run `llamaserve rm --force {name}`, or send `"force": true`.',
            "model",
        )


def key_that_uses(spec: ModelSpec, found: ModelFiles | None, repo: str | None, files: Collection[str]) -> str | None:
    """Returns the entry's first key that names `repo`, or leads to one of `files`, which are real paths.

    `found` is the entry's files on disk, with the projector and the head that it does not name.
    """
    for key, source in _sources(spec, found):
        if isinstance(source, Path):
            if any(os.path.realpath(path) in files for path in _files_at(source)):
                return key
        elif repo and _as_repo(source) == repo:
            return key
    return None


def list_users(users: dict[str, str]) -> str:
    """Returns text such as "coder (`hf`), large (`draft`)"."""
    named = [f"{name} (`{key}`)" for name, key in users.items()]
    more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
    return ", ".join(named[:_MOST_NAMED]) + more


def _sources(spec: ModelSpec, found: ModelFiles | None) -> Iterator[tuple[str, Path | str]]:
    named = {"hf": spec.hf, "path": spec.path, "draft": spec.draft, "projector": spec.projector}
    yield from ((key, source) for key, source in named.items() if source)
    yield from (("adapters", adapter.source) for adapter in spec.adapters)
    if isinstance(spec.template, Path):
        yield "template", spec.template
    if found:
        on_disk = {"hf": found, "draft": found.draft, "projector": found.projector}
        yield from ((key, files.path) for key, files in on_disk.items() if files)
        yield from (("adapters", adapter.path) for adapter in found.adapters)


def _files_at(path: Path) -> list[Path]:
    """Returns the files of a PEFT folder, or else the parts of a GGUF."""
    try:
        return list(path.iterdir())
    except (OSError, ValueError):
        return parts_of(path)


def _as_repo(text: str) -> str | None:
    with suppress(ValueError):
        return str(RepoRef.parse(text))
    return None
