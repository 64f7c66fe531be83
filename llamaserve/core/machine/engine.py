"""Where the installed engine is, what it can drive, and the command that installs another.

Our installer gives each engine a folder of its own, and names the one in use in a `.pth` file. That puts it after
site-packages on Python's path, so an engine that the user installs with pip wins.
"""

import os
import re
import shutil
import site
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import requires
from pathlib import Path

from llamaserve.core.machine.facts import read
from llamaserve.core.machine.gpus import is_intel_mac

ENGINES = "llamaserve-engines"
POINTER = "llamaserve-engine.pth"
IMPORT_FAILED = "The engine does not load"
_NOT_GPU = ("base", "cpu", "rpc", "blas")


@dataclass(frozen=True)
class Build:
    version: str
    features: tuple[str, ...]  # such as AVX2
    has_rpc: bool


def pinned_version() -> str:
    """Returns the one version of llama-cpp-python whose C structs and log lines this code knows."""
    pins = (line for line in requires("llamaserve") or () if line.startswith("llama-cpp-python=="))
    return next(pins).partition("==")[2]


def site_folder() -> Path:
    """Returns the site-packages folder that llamaserve is installed for."""
    users = Path(site.getusersitepackages())
    return (
        users
        if site.ENABLE_USER_SITE and any(users.glob("llamaserve-*.dist-info"))
        else Path(sysconfig.get_path("purelib"))
    )


def engine_package() -> Path | None:
    """Returns the `llama_cpp` that a new process would import. The pointer may have moved since this one began."""
    own = site_folder()
    folders = [folder for folder in map(Path, sys.path) if folder.parent.name != ENGINES]
    folders.insert(folders.index(own) + 1 if own in folders else len(folders), own / read(own / POINTER))
    return next((folder / "llama_cpp" for folder in folders if (folder / "llama_cpp/__init__.py").is_file()), None)


def engine_libraries() -> list[Path]:
    package = engine_package()
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or (package and package / "lib")
    return sorted(Path(folder).glob("*ggml*")) if folder else []


def gpu_backends() -> list[str]:
    """Returns the engine's GPU back ends, such as "cuda". Each is a library of its own."""
    names = {found[1] for path in engine_libraries() if (found := re.search(r"ggml-(\w+)", path.name))}
    if is_intel_mac():
        names.discard("metal")
    return sorted("rocm" if name == "hip" else name for name in names.difference(_NOT_GPU))


def backend_in_use() -> str:
    """Returns the engine's first GPU back end, or "cpu" if it has none."""
    return next(iter(gpu_backends()), "cpu")


def install_command(backend: str = "") -> str:
    return f"{_program()} engine install {backend}".strip()


def no_rpc() -> str:
    """Returns the message for an engine that was built without RPC."""
    return f"The installed engine has no RPC, which nodes need. Compile one that has: {install_command('source')}"


def _program() -> str:
    """Returns how to type `llamaserve` here, in any shell. A clone's environment is not on the PATH."""
    scripts, found = Path(sysconfig.get_path("scripts")), shutil.which("llamaserve")
    own = shutil.which("llamaserve", path=scripts)
    if not own or (found and Path(found).samefile(own)):
        return "llamaserve"
    path = scripts / "llamaserve"
    path = path.relative_to(Path.cwd()) if scripts.parent.parent == Path.cwd() else path
    # PowerShell takes a command that starts with a quote for text, so each folder gets quotes of its own.
    quote = '"{}"'.format if sys.platform == "win32" else lambda name: "'{}'".format(name.replace("'", "'\\''"))
    names = path.relative_to(path.anchor).parts
    return str(Path(path.anchor, *(name if re.fullmatch(r"[\w.-]+", name) else quote(name) for name in names)))
