"""Makes .venv, with llamaserve, its libraries and an engine. A second run does only what has changed.

This runs before anything is installed, so it uses the standard library alone, and starts on an old Python.
"""

import argparse
import hashlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
SITE_PACKAGES = "Lib/site-packages" if os.name == "nt" else "lib/python*/site-packages"
PIP_INSTALL = (str(PYTHON), "-m", "pip", "--disable-pip-version-check", "install", "--quiet")
OLDEST_PYTHON = (3, 11)
ENGINE = "llama-cpp-python"
ENGINE_NEEDS = ("diskcache",)  # beside our own libraries


def set_up(*, compile_first: bool, dev: bool = False, engine: bool = True) -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(
            f"llamaserve needs Python 3.11 or later, and this is {sys.version.split()[0]}. Get one from python.org, "
            "or name one that you have, as in `python3.12 start.py` or `make run PYTHON=python3.12`."
        )
    if not compile_first and not VENV.exists():
        check_visual_cpp()
    make_venv()
    flags = ["--compile"] * compile_first + ["--new"] * install_libraries(dev)
    # It says what went wrong itself.
    if engine and (status := subprocess.call([str(PYTHON), "-P", "-m", "llamaserve.install", *flags])):
        sys.exit(status)


def check_visual_cpp() -> None:
    """Stops before any download if no prebuilt engine could load."""
    if advice := runpy.run_path(str(ROOT / "llamaserve/core/machine/visual_cpp.py"))["why_no_runtime"]():
        sys.exit(advice)


def make_venv() -> None:
    has_pip = PYTHON.with_stem("pip").exists()
    if has_pip and PYTHON.exists():
        return
    print("Making .venv ...", flush=True)
    if subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit("Python can't make a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv")


def install_libraries(dev: bool) -> bool:
    """Installs all but the engine, which pip would compile, and returns whether there was anything to do."""
    import tomllib

    text, marker = (ROOT / "pyproject.toml").read_text(encoding="utf-8"), VENV / "packages.done"
    state = hashlib.sha256(os.fsencode(ROOT) + text.encode()).hexdigest()[:12]
    if marker.exists() and marker.read_text() in (f"{state} {dev}", f"{state} {True}"):
        return False
    project = tomllib.loads(text)["project"]
    wanted = [*project["dependencies"], *ENGINE_NEEDS, *(project["optional-dependencies"]["dev"] if dev else ())]
    libraries = [line for line in wanted if not line.startswith(ENGINE)]
    for what, arguments in (("the libraries", libraries), ("llamaserve", ["--no-deps", "--editable", "."])):
        print(f"Installing {what} into .venv ...", flush=True)
        if subprocess.call([*PIP_INSTALL, *arguments], cwd=ROOT):
            sys.exit(f"pip could not install {what}; its reason is above. Check the connection, and run this again.")
    # Up to 3.12, Python on Windows reads a .pth file in the local code page. A relative path has no letters to misread.
    for link in VENV.glob(f"{SITE_PACKAGES}/_*llamaserve.pth"):
        link.write_text(os.path.relpath(ROOT, link.parent))
    marker.write_text(f"{state} {dev}")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Makes .venv, and compiles the engine for this machine if it can.")
    parser.add_argument("--dev", action="store_true", help="also install the tools for tests and benchmarks")
    parser.add_argument("--no-engine", action="store_true", help="install only the libraries")
    options = parser.parse_args()
    set_up(compile_first=True, dev=options.dev, engine=not options.no_engine)
