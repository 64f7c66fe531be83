"""Compiles the engine for this machine, once. It gets the processor's own instructions, and RPC."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamaserve.core.machine.cores import processor
from llamaserve.core.machine.engine import pinned_version
from llamaserve.core.machine.facts import output
from llamaserve.core.machine.gpus import Gpu
from llamaserve.install import pip

_FLAGS = ("-DGGML_NATIVE=ON", "-DGGML_RPC=ON")
# The engine's own advice for such cards, which makes them run the kernels of the generation before.
_WITHOUT_TENSOR_CORES = ("-DCMAKE_CUDA_ARCHITECTURES=61-virtual;80-virtual", "-DGGML_CUDA_FORCE_MMQ=ON")
_UNUSED_SOURCE = re.compile(r"[^/]+/vendor/llama\.cpp/(ui|examples)/")
NO_COMPILER = """There is no C++ compiler. To install one:
  Debian, Ubuntu   sudo apt install build-essential
  Fedora           sudo dnf install gcc-c++
  macOS            xcode-select --install
  Windows          Visual Studio's Build Tools, with "Desktop development with C++\""""


@dataclass(frozen=True)
class Compiled:
    """An engine that is compiled on this machine with these flags."""

    backend: str  # the one that we asked for. The user's CMAKE_ARGS may add another.
    flags: str
    wheels: Path  # pip's own wheel cache ignores CMAKE_ARGS, so we keep one that doesn't

    def __str__(self) -> str:
        return "an engine compiled here" + ("" if self.backend == "cpu" else f" for {self.backend}")

    def install_into(self, folder: Path, say: Callable[[str], None]) -> None:
        say(f"Trying {self} ...")
        pip.install_into(folder, str(self.wheel(say)))

    def wheel(self, say: Callable[[str], None]) -> Path:
        """Returns the kept wheel, and compiles it first if there is none."""
        if not any(self.wheels.glob("*.whl")):
            if not has_compiler():
                raise pip.InstallFailed(NO_COMPILER)
            self.wheels.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.wheels) as workspace:
                wheel = self._build(Path(workspace), say)
                wheel.replace(self.wheels / wheel.name)
        return next(self.wheels.glob("*.whl"))

    def _build(self, workspace: Path, say: Callable[[str], None]) -> Path:
        log = self.wheels / "build.log"
        say(f"Compiling with {self.flags}\nThis takes some minutes, once. The log is {log}")
        environment = os.environ | {"CMAKE_ARGS": self.flags, "PYTHONUNBUFFERED": "1"}
        environment.pop("SOURCE_DATE_EPOCH", None)  # it turns off the processor's own instructions
        command = [*pip.PIP, "wheel", "--verbose", "--no-cache-dir", "--no-deps", "--no-binary", pip.PACKAGE]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
            source = unpack_source(Path(short)) if sys.platform == "win32" else f"{pip.PACKAGE}=={pinned_version()}"
            with subprocess.Popen(
                [*command, "--wheel-dir", workspace, source],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as build:
                _log_and_show_progress(build.stdout or (), log, say)
        if build.returncode:
            last_lines = "\n".join(log.read_text(encoding="utf-8").splitlines()[-30:])
            raise pip.InstallFailed(f"It did not compile. The log is {log}, and ends:\n{last_lines}")
        return next(workspace.glob("*.whl"))


def compiled_for(gpus: Sequence[Gpu], cache_dir: Path) -> list[Compiled]:
    """Returns the builds to try: with the GPU where its toolkit is installed, and then without."""
    # A native build suits only the processor and the GPU that it was made on.
    cards = "\n".join(gpu.name for gpu in gpus if gpu.backend == "cuda")
    hardware = f"{platform.machine()} {platform.libc_ver()} {processor()} {cards}"

    def compiled(backend: str, *gpu_flags: str) -> Compiled:
        flags = " ".join([*_FLAGS, *compiler_flags(), *gpu_flags, own_flags()]).strip()
        return Compiled(backend, flags, cache_dir / "wheels" / f"{pinned_version()}-{digest(flags + hardware)}")

    if sys.platform == "darwin":  # the package always builds Metal there, whatever the flags say
        return [compiled("metal", "-DGGML_METAL=ON") if gpus else compiled("cpu")]
    if for_cuda := cuda_flags(gpus):
        return [compiled("cuda", *for_cuda), compiled("cpu")]
    return [compiled("cpu")]


def cuda_flags(gpus: Sequence[Gpu]) -> list[str]:
    """Returns the flags that build CUDA for these GPUs, or none if there is no NVIDIA card or no toolkit."""
    nvcc = find_nvcc()
    if not nvcc or not any(gpu.backend == "cuda" for gpu in gpus):
        return []
    flags = ["-DGGML_CUDA=ON"]
    if sys.platform != "win32":
        flags.append(f"-DCMAKE_CUDA_COMPILER={nvcc}")
    if any(gpu.lacks_tensor_cores for gpu in gpus):
        flags += _WITHOUT_TENSOR_CORES
    return flags


def find_nvcc() -> str | None:
    """Returns the CUDA Toolkit's compiler, if it is installed."""
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def compiler_flags() -> list[str]:
    """Returns flags that turn AMX off for GCC before 13.3, whose AMX code dies in the engine's first step."""
    if "amx_int8" not in processor():  # those versions drop most of the tile configuration
        return []
    version = output(os.environ.get("CXX") or "c++", "-dumpfullversion")
    is_affected = [11] <= [int(number) for number in re.findall(r"\d+", version)] < [13, 3]
    return [f"-DCMAKE_{language}_FLAGS=-mno-amx-int8" for language in ("C", "CXX") if is_affected]


def own_flags() -> str:
    """Returns the user's own CMake flags."""
    return os.environ.get("CMAKE_ARGS", "").strip()


def has_compiler() -> bool:
    vswhere = Path(os.environ.get("PROGRAMFILES(X86)", ""), "Microsoft Visual Studio/Installer/vswhere.exe")
    if sys.platform == "win32" and output(str(vswhere), "-products", "*", "-find", "VC/Tools/MSVC/**/cl.exe"):
        return True
    names = shlex.split(os.environ.get("CXX", ""), posix=sys.platform != "win32")[:1] or ["c++", "g++", "clang++"]
    return any(output(name, "--version") for name in names)  # macOS has a c++ that only offers to install the real one


def unpack_source(folder: Path) -> Path:
    """Downloads and unpacks the engine's source. On Windows it leaves out the web page, whose paths are too long."""
    links = pip.look_up({}, "--no-binary=:all:")
    if not links:
        raise pip.InstallFailed(f"pip finds no source of {pip.PACKAGE} {pinned_version()}.")
    try:
        with urllib.request.urlopen(links[0], timeout=30) as data, tarfile.open(fileobj=data, mode="r|gz") as archive:
            wanted = (file for file in archive if sys.platform != "win32" or not _UNUSED_SOURCE.match(file.name))
            archive.extractall(folder, wanted, filter="data")
    except (OSError, tarfile.TarError) as error:
        raise pip.InstallFailed(f"The engine's source can't be downloaded: {error}.") from None
    return next(folder.glob("*/pyproject.toml")).parent


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _log_and_show_progress(lines: Iterable[str], log: Path, say: Callable[[str], None]) -> None:
    """Logs the build's output, and shows each twentieth of its progress."""
    start, shown = time.monotonic(), -1
    with log.open("w", encoding="utf-8", buffering=1) as file:
        for line in lines:
            file.write(line)
            seconds = time.monotonic() - start
            # Ninja counts [12/345], and make [ 3%]. Visual Studio only names each library that it has made.
            if step := re.match(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ", line):
                percent = 100 * int(step[1]) // int(step[2] or 100)
                if percent // 5 != shown:
                    shown = percent // 5
                    say(f"  {percent:3}% compiled after {seconds:.0f} s")
            elif made := re.match(r"\s*([\w-]+)\.vcxproj -> ", line):
                say(f"  {made[1]} compiled after {seconds:.0f} s")
