"""Where the catalog is: the current folder's, the user's own, or the one that we ship."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from llamaserve.core.errors import CatalogError
from llamaserve.core.files import atomic_write
from llamaserve.registry.catalog.file import read_catalog

# Of each shipped catalog. In a clone it is the current folder's too, so only a digest can tell that it was edited.
SHIPPED_DIGESTS = ("0eeeb022d3554119", "8a0de8da39fcab56", "cd6426532f2072b9")
_LARGEST_SHIPPED = 2**16
# A line that only our catalogs have. Other tools' files often have `models:` and `path:` too.
_OUR_KEYS = re.compile(rb"(?im)^folders\s*:|^[^#\n]*\b(hf\s*:\s*\S+/|path\s*:.*\.gguf)")


def shipped_catalog() -> Path:
    package = Path(__file__).resolve().parents[2]
    in_wheel = package / "models.yaml"
    return in_wheel if in_wheel.exists() else package.parent / "models.yaml"


def users_catalog() -> Path:
    return platformdirs.user_config_path("llamaserve") / "models.yaml"


def catalog_places(given: Path | None) -> tuple[Path, ...]:
    return (
        (given.expanduser().absolute(),) if given else (Path.cwd() / "models.yaml", users_catalog(), shipped_catalog())
    )


def choose_catalog(places: Sequence[Path]) -> Path:
    """Returns the first catalog that somebody has written in, or else the first that exists."""
    present = [place for place in places if is_catalog(place)] or places[-1:]
    return next((place for place in present[:-1] if not is_untouched(place)), _fallback(present))


def is_catalog(path: Path) -> bool:
    """Whether the file exists and is meant as a catalog, with or without a mistake in it."""
    return os.path.exists(path) and not why_passed_over(path)  # noqa: PTH110  (Path's can raise)


def is_from_folder(path: Path) -> bool:
    """Whether this is the current folder's `models.yaml`, which can come from anyone, and not the user's or ours."""
    trusted = map(os.path.realpath, (users_catalog(), shipped_catalog()))
    return path == Path.cwd() / "models.yaml" and os.path.realpath(path) not in trusted


def why_passed_over(path: Path) -> str | None:
    """Returns the reason why a file that exists is not taken for a catalog, or None if it is one.

    A catalog with a mistake is still a catalog, so that the mistake is reported.
    """
    if _start_of(path) == b"":
        return "It is empty."
    if not is_from_folder(path):
        return None
    try:
        return "It is empty." if read_catalog(path).is_blank else None
    except CatalogError as error:
        text = (_start_of(path) or b"").replace(b"\0", b"")  # UTF-16 spells ASCII with a zero byte beside each letter
        return None if _OUR_KEYS.search(text) else error.message


def _fallback(present: Sequence[Path]) -> Path:
    # The user's own starts as a copy of the shipped one, and is still where they will write.
    return users_catalog() if users_catalog() in present else present[0]


def is_untouched(path: Path) -> bool:
    return digest(_start_of(path) or b"") in SHIPPED_DIGESTS


def _start_of(path: Path) -> bytes | None:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_LARGEST_SHIPPED)
    return None


def digest(catalog: bytes) -> str:
    """Without whitespace, since Git changes line ends on Windows."""
    return hashlib.sha256(b"".join(catalog.split())).hexdigest()[:16]


def editable_catalog(given: Path | None) -> Path:
    """The catalog in use if it is the user's. Otherwise their own, which starts as a copy of the shipped one."""
    path = choose_catalog(catalog_places(given))
    if not given and is_untouched(path):
        path = users_catalog()
    try:
        if not path.exists() or _start_of(path) == b"":
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path.resolve()) as file:
                file.write(shipped_catalog().read_bytes())
    except OSError as error:
        fix = "Check its folder's room and permissions, or name another file with --catalog"
        raise CatalogError(f"{path} can't be created: {error.strerror}. {fix}.") from None
    return path
