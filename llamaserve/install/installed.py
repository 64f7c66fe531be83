"""The engine that is in use, where it came from, and the switch to another."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path

from filelock import FileLock, Timeout

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.files import atomic_write
from llamaserve.core.machine.engine import ENGINES, POINTER, engine_package, pinned_version, site_folder
from llamaserve.core.machine.facts import read
from llamaserve.core.machine.receipt import Receipt, read_receipt, write_receipt
from llamaserve.install.pip import PACKAGE


@dataclass(frozen=True)
class Installed:
    folder: Path
    version: str
    receipt: Receipt | None

    @property
    def origin(self) -> str:
        return self.receipt.origin if self.receipt else "unknown"

    @property
    def is_pinned_version(self) -> bool:
        return self.version.partition("+")[0] == pinned_version()


def find_installed() -> Installed | None:
    package = engine_package()
    if not package:
        return None
    wheel = _wheel_in(package.parent)
    return Installed(package.parent, wheel.version if wheel else "unknown", read_receipt())


@contextmanager
def installing() -> Iterator[None]:
    """Holds the installer's lock. Afterwards it deletes every engine's folder but the one in use."""
    engines = site_folder() / ENGINES
    try:
        engines.mkdir(exist_ok=True)
        with FileLock(engines / "lock", blocking=False):
            try:
                yield
            finally:
                for folder in set(engines.glob("*/")) - {site_folder() / read(site_folder() / POINTER)}:
                    shutil.rmtree(folder, ignore_errors=True)  # on Windows, a running server keeps its own
    except Timeout:
        raise LlamaserveError("Another engine is being installed right now. Wait for that to end.") from None
    except OSError as error:
        raise LlamaserveError(
            f"The engine can't be changed: {error}. Stop any running llamaserve, and check that {site_folder()} "
            "has room and that you may write there."
        ) from None


def new_folder() -> Path:
    return site_folder() / ENGINES / secrets.token_hex(4)


def switch_to(folder: Path, receipt: Receipt) -> None:
    """Makes an engine the one in use, and removes any that pip installed, since Python would prefer that.

    Wherever this is interrupted, Python finds a whole engine: the old one until a rename, and then the new.
    """
    site = site_folder()
    write_receipt(folder, receipt)
    with atomic_write(site / POINTER) as pointer:
        pointer.write(f"{ENGINES}/{folder.name}\n".encode())
    if (site / "llama_cpp").exists():
        (site / "llama_cpp").rename(new_folder())
    if old := _wheel_in(site):
        for file in old.files or ():
            (site / file).unlink(missing_ok=True)
        for leftover in site.glob("llama_cpp_python-*.dist-info"):
            shutil.rmtree(leftover)
    if (package := engine_package()) != folder / "llama_cpp":
        raise LlamaserveError(f"The new engine is installed, but Python finds the one in {package} first. Remove it.")


def _wheel_in(folder: Path) -> Distribution | None:
    return next(iter(distributions(name=PACKAGE, path=[str(folder)])), None)
