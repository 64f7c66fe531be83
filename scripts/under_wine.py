"""Runs the tests on Windows' own Python under Wine, in a copy of the clone that sets itself up as a user's would."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from llamaserve.core.machine.facts import output
from llamaserve.install import pip
from llamaserve.install.kernels import ZIG, compiler_arguments
from scripts.engine_builds import built, cached, from_conda_forge, need_debian_packages, run
from scripts.set_up import ENGINE, ENGINE_NEEDS, ROOT
from scripts.wheels import files_of, publish

PACKAGES = "cmake", "ninja-build", "wine", "wine64", "g++-mingw-w64-x86-64-posix"
GCC, GXX = "x86_64-w64-mingw32-gcc-posix", "x86_64-w64-mingw32-g++-posix"
FLAGS = [
    "-DLLAMA_BUILD_MTMD=ON",
    "-DCMAKE_SYSTEM_NAME=Windows",
    "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
    "-DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601",
]
FLAGS += [f"-DCMAKE_C_COMPILER={GCC}", f"-DCMAKE_CXX_COMPILER={GXX}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG"]
RUNTIME = "libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll"
# pip judges markers for the host, so it misses what only Windows needs. The rest builds llamaserve.
ALSO_NEEDED = "colorama", "tzdata", "hatchling", "editables"
# Wine 8 lacks this library, which extensions written in Rust import.
BCRYPT_PRIMITIVES = """
unsigned char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) { return SystemFunction036(buffer, size); }
"""
HEADER = "include/ggml.h"  # which the real wheels have, and our kernels are built with
KEEP_KERNELS = "import sys, pathlib, llamaserve.install.kernels as k; k.check_and_keep(pathlib.Path(sys.argv[1]))"
TESTS_FAILED = 1
HOME = cached("wine")
CLONE = HOME / "Zoë's 模型"  # a space, a quote, and letters both within the code page and outside it
PYTHON = CLONE / ".venv/Scripts/python.exe"


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def engine_index() -> Path:
    index = cached("windows-index", FLAGS, HEADER)
    if not any(index.rglob("index.html")):
        with built("mtmd", FLAGS) as (package, libraries):
            dlls = [*libraries.glob("*.dll"), *(Path(output(GXX, f"-print-file-name={name}")) for name in RUNTIME)]
            files = files_of(package) | {f"llama_cpp/lib/{dll.name}": dll.read_bytes() for dll in dlls}
            publish(index / "cpu", files | {HEADER: (package.parent / "vendor/llama.cpp/ggml" / HEADER).read_bytes()})
    return index


def library_wheels() -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"], *ENGINE_NEEDS, *ALSO_NEEDED]
    folder = cached("windows-libraries", wanted)
    if not (folder / "done").exists():
        target = "--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:", "--dest", folder
        run(sys.executable, "-m", "pip", "download", "-qq", *target, *(x for x in wanted if not x.startswith(ENGINE)))
        (folder / "done").touch()
    return folder


def wine_environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
    inherited.pop("HF_HUB_ETAG_TIMEOUT", None)  # a mirror may ask for one that is too long for Windows' sockets
    return inherited | {
        "LC_ALL": "C.UTF-8",
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=d",  # Python's own C runtime, and no dialogs
        "WINEPATH": ";".join(windows_path(HOME / folder) for folder in ("python", "python/Library/bin")),
        "HF_HUB_DISABLE_SYMLINKS": "1",  # as for most users. Wine says that it has made a link, and has not.
        "PIP_NO_INDEX": "1",
        "PIP_COMPILE": "0",
        "PIP_FIND_LINKS": f"file:///Z:{library_wheels()}",
        "LLAMASERVE_ENGINE_INDEX": f"file:///Z:{engine_index()}",
    }


def install_windows(environment: dict[str, str]) -> None:
    library = HOME / "prefix/drive_c/windows/system32/bcryptprimitives.dll"
    if not (HOME / "done").exists():
        from_conda_forge(HOME / "python", "--platform=win-64", "python=3.11", "pip")
        run("wine", "wineboot", "--init", env=environment)
        run("wine", "winecfg", "-v", "win10", env=environment)
        if not library.exists():
            with tempfile.NamedTemporaryFile("w", suffix=".c") as source:
                print(BCRYPT_PRIMITIVES, file=source, flush=True)
                run(GCC, "-shared", "-o", library, source.name, "-ladvapi32")
        (HOME / "done").touch()


def copy_clone() -> None:
    for old in CLONE.glob("*"):
        if old.is_dir() and not old.name.startswith("."):
            shutil.rmtree(old)
    for name in output("git", "-C", str(ROOT), "ls-files", "-coz", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (CLONE / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, CLONE / name)


def wine(environment: dict[str, str], *command: object) -> int:
    """Python starts only if Wine's input is the null device and its output is a pipe."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *map(str, command)], cwd=CLONE, env=environment, **streams) as process:
        subprocess.run(["cat"], stdin=process.stdout, check=True)
    return process.returncode


def install_kernels(environment: dict[str, str]) -> None:
    """Cross-compiles our kernels with the Zig that Windows would use, since zig.exe can't run under Wine 8."""
    zig = cached("zig", ZIG)
    if not zig.exists():
        pip.install_into(zig, ZIG)
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        library = Path(scratch, "kernels.dll")
        target = "--target=x86_64-windows-gnu", "-mcpu=native", "-s"
        run(zig / "ziglang/zig", "cc", *target, *compiler_arguments(library))
        if wine(environment, PYTHON, "-c", KEEP_KERNELS, windows_path(library)):
            sys.exit("The kernels failed their check under Wine.")


def main() -> None:
    need_debian_packages(*PACKAGES)
    install_windows(environment := wine_environment())
    copy_clone()
    set_up = HOME / "python/python.exe", "scripts/set_up.py", "--dev"
    pytest = PYTHON, "-m", "pytest", "-rsfE", *sys.argv[1:]
    # Now and then Wine fails to start a process, with the status 0xc0000142. So what fails gets one more try.
    if wine(environment, *set_up) and wine(environment, *set_up):
        sys.exit("llamaserve could not be set up under Wine.")
    install_kernels(environment)
    if (status := wine(environment, *pytest, "--cache-clear")) == TESTS_FAILED:
        print("Running the failed tests once more.", flush=True)
        status = wine(environment, *pytest, "--last-failed")
    sys.exit(status)


if __name__ == "__main__":
    main()
