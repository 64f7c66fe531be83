"""Finds the catalog file: the current folder's, the user's own, or the one that we ship."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from llamaserve.core.errors import CatalogError
from llamaserve.core.files import atomic_write
from llamaserve.registry.catalog.file import read_catalog
from llamaserve.registry.catalog.shipped import SHIPPED_PATH

_START_BYTES = 2**16
# A line that only our catalogs have. Other tools' files often have `models:` and `path:` too.
_OUR_KEYS = re.compile(rb"(?im)^folders\s*:|^[^#\n]*\b(hf\s*:\s*\S+/|path\s*:.*\.gguf)")


def users_catalog() -> Path:
    return platformdirs.user_config_path("llamaserve") / "models.yaml"


def catalog_places(given: Path | None) -> tuple[Path, ...]:
    """Returns the paths at which to look for the catalog, best first. `given` is that of `--catalog`."""
    if given:
        return (given.expanduser().absolute(),)
    return Path.cwd() / "models.yaml", users_catalog(), SHIPPED_PATH


def choose_catalog(places: Sequence[Path]) -> Path:
    """Returns the first place that has a catalog, or else the last."""
    return next(filter(is_catalog, places), places[-1])


def is_catalog(path: Path) -> bool:
    """Returns whether the file exists and is meant as a catalog, with or without a mistake in it."""
    return os.path.exists(path) and not why_passed_over(path)


def is_from_folder(path: Path) -> bool:
    """Returns whether this is a `models.yaml` in the current folder that can come from anyone."""
    trusted = map(os.path.realpath, (users_catalog(), SHIPPED_PATH))
    return path == Path.cwd() / "models.yaml" and os.path.realpath(path) not in trusted


def why_passed_over(path: Path) -> str | None:
    """Returns the reason why a file that exists is not taken for a catalog, or None if it is one.

    A catalog with a mistake is still a catalog, so that the mistake is reported.
    """
    if _read_start(path) == b"":
        return "It is empty."
    if not is_from_folder(path):
        return None
    try:
        return "It is empty." if read_catalog(path).is_blank else None
    except CatalogError as error:
        text = (_read_start(path) or b"").replace(b"\0", b"")  # in UTF-16, each ASCII letter has a zero byte
        return None if _OUR_KEYS.search(text) else error.message


def _read_start(path: Path) -> bytes | None:
    """Returns the first bytes of the file, or None if it can't be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_START_BYTES)
    return None


def editable_catalog(given: Path | None) -> Path:
    """Returns the catalog in use if the user wrote it, or else their own, created as a copy of the shipped one."""
    path = choose_catalog(catalog_places(given))
    if not given and path == SHIPPED_PATH:
        path = users_catalog()
    try:
        if not path.exists() or _read_start(path) == b"":
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path.resolve()) as file:
                file.write(SHIPPED_PATH.read_bytes())
    except OSError as error:
        fix = "Check its folder's room and permissions, or name another file with --catalog"
        raise CatalogError(f"{path} can't be created: {error.strerror}. {fix}.") from None
    return path
