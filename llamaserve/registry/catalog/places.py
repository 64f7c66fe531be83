"""Where the catalog is: the current folder's, the user's own, or the one that we ship."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from llamaserve.core.errors import CatalogError

# Of each shipped catalog. In a clone it is the current folder's too, so only a digest can tell that it was edited.
SHIPPED_DIGESTS = ("0eeeb022d3554119", "8a0de8da39fcab56")
_LARGEST_SHIPPED = 2**16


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
    """The first that somebody has written in, or else the first that exists."""
    present = [place for place in places if os.path.exists(place)] or places  # noqa: PTH110  (Path's can raise)
    return next((place for place in present[:-1] if not is_untouched(place)), _fallback(present))


def _fallback(present: Sequence[Path]) -> Path:
    # The user's own starts as a copy of the shipped one, and is still where they will write.
    return users_catalog() if users_catalog() in present else present[0]


def is_untouched(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return digest(file.read(_LARGEST_SHIPPED)) in SHIPPED_DIGESTS
    return False


def digest(catalog: bytes) -> str:
    """Without whitespace, since Git changes line ends on Windows."""
    return hashlib.sha256(b"".join(catalog.split())).hexdigest()[:16]


def editable_catalog(given: Path | None) -> Path:
    """The catalog in use if it is the user's. Otherwise their own, which starts as a copy of the shipped one."""
    path = choose_catalog(catalog_places(given))
    if not given and is_untouched(path):
        path = users_catalog()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(shipped_catalog().read_bytes())
    except OSError as error:
        raise CatalogError(f"{path} can't be created: {error.strerror}. Name another file with --catalog.") from None
    return path
