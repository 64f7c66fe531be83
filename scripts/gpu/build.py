"""Builds the engine and llama-server in one tree, so that both have the same kernels. A stopped build goes on."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.peer import FLAGS
from llamaserve.core.machine.engine import pinned_version
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.install.compiled import compiler_flags, cuda_flags, unpack_source
from scripts.engine_builds import run
from scripts.set_up import ROOT

HOME = ROOT / "build" / f"gpu-{pinned_version()}"
ENGINE = HOME / "engine"  # a folder for PYTHONPATH
_TREE = HOME / "cmake"
SERVER = _TREE / "bin" / "llama-server"


def find_source(given: Path | None) -> Path:
    """Returns the unpacked source package of llama-cpp-python. Only if none is given is it downloaded."""
    if not given:
        HOME.mkdir(parents=True, exist_ok=True)
        return next(HOME.glob("llama_cpp_python-*"), None) or unpack_source(HOME)
    start = given / "llama_cpp/__init__.py"
    if not (start.is_file() and (given / "vendor/llama.cpp/CMakeLists.txt").is_file()):
        sys.exit(f"{given} lacks llama_cpp/ or vendor/llama.cpp/. Unpack llama-cpp-python's source package there.")
    if f'"{pinned_version()}"' not in start.read_text(encoding="utf-8"):
        sys.exit(f"{given} is not the source of llama-cpp-python {pinned_version()}, which llamaserve needs.")
    return given


def backend_flags() -> list[str]:
    """Returns the flags for Metal on a Mac, for CUDA where its toolkit is installed, and otherwise for Vulkan."""
    if sys.platform == "darwin":
        return ["-DGGML_METAL=ON"]
    return cuda_flags(find_gpus()) or ["-DGGML_VULKAN=ON"]


def build_engine(source: Path, flags: list[str]) -> None:
    """Compiles the libraries, and lays them out in `ENGINE` as a wheel does. The installed engine is left alone."""
    if not shutil.which("cmake"):
        sys.exit("Building the engine needs CMake. Install it, and run this again.")
    shared = ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
    llama = source / "vendor/llama.cpp"
    run("cmake", "--log-level=WARNING", "-S", llama, "-B", _TREE, *FLAGS, *shared, *compiler_flags(), *flags)
    _compile("llama", "mtmd")
    shutil.rmtree(ENGINE, ignore_errors=True)
    shutil.copytree(source / "llama_cpp", ENGINE / "llama_cpp")
    shutil.copytree(llama / "ggml/include", ENGINE / "include")
    not_ours = shutil.ignore_patterns("llama-*", "libllama-*")  # llama-server's, from an earlier run
    shutil.copytree(SERVER.parent, ENGINE / "llama_cpp/lib", symlinks=True, ignore=not_ours, dirs_exist_ok=True)


def build_server() -> None:
    _compile("llama-server")


def _compile(*targets: str) -> None:
    run("cmake", "--build", _TREE, "--parallel", os.cpu_count(), "--target", *targets)
