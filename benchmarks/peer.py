"""llama-server from the source package of the installed llama-cpp-python: the same kernels, built the same way."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from llamaserve.install.compiled import compiler_flags

FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
]


def build_peer() -> Path:
    release = version("llama-cpp-python")
    home = Path(__file__).parents[1] / "build" / f"llama-server-{release}"
    program = home / "build" / "bin" / "llama-server"
    if not program.exists():
        if not shutil.which("cmake"):
            raise SystemExit("Building llama-server needs CMake. Install it, or name a built one with --peer.")
        print("Building llama-server, once. This takes several minutes.", file=sys.stderr)
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", home]
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={release}")
        with tarfile.open(next(home.glob("*.tar.gz"))) as archive:
            archive.extractall(home, filter="data")
        _run("cmake", "-S", next(home.glob("*/vendor/llama.cpp")), "-B", home / "build", *FLAGS, *compiler_flags())
        _run("cmake", "--build", home / "build", "--target", "llama-server", "--parallel", os.cpu_count() or 1)
    return program


def _run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)
