"""Makes .venv, with llama-cpp-python built for this machine. A second run does only what has changed.

This runs before anything is installed, so it uses the standard library alone, and starts on an old Python.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = (str(PYTHON), "-m", "pip", "--disable-pip-version-check")
OLDEST_PYTHON = (3, 11)
FLAGS = ("-DGGML_NATIVE=ON", "-DGGML_RPC=ON", "-DLLAVA_BUILD=OFF")


@dataclass(frozen=True)
class Engine:
    version: str
    flags: str
    hardware: str  # a native build suits only the processor and GPU that it was made on

    @property
    def key(self) -> str:
        return f"{self.version}-{digest(self.flags + self.hardware)}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Makes .venv, with llama-cpp-python built for this machine.")
    parser.add_argument("--dev", action="store_true", help="also install the tools for tests and benchmarks")
    target = ".[dev]" if parser.parse_args().dev else "."
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("llamaserve needs Python 3.11 or later. Name one, as in `make run PYTHON=python3.12`.")

    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    make_venv()
    engine = choose_engine(project)
    if done("engine") != engine.key:
        run(*PIP, "install", "--quiet", "--force-reinstall", "--no-deps", str(find_or_build(engine)))
        mark_done("engine", engine.key)
    state = digest(f"{ROOT}{project}")
    if done("packages") not in (f"{state} {target}", f"{state} .[dev]"):
        say("Installing llamaserve and its libraries into .venv ...")
        run(*PIP, "install", "--quiet", "--editable", target)
        mark_done("packages", f"{state} {target}")


def make_venv() -> None:
    if PYTHON.exists() and PYTHON.with_stem("pip").exists():
        return
    say("Making .venv ...")
    if subprocess.run([sys.executable, "-m", "venv", str(VENV)]).returncode:
        sys.exit("Python can't make a virtual environment. On Debian or Ubuntu: sudo apt install python3-venv")


def choose_engine(project: str) -> Engine:
    version = re.findall(r'"llama-cpp-python==([^"]+)"', project)[0]
    gpus = output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    flags = [*FLAGS, *gpu_flags(gpus), os.environ.get("CMAKE_ARGS", "")]
    return Engine(version, " ".join(flags).strip(), f"{platform.machine()} {platform.libc_ver()} {processor()} {gpus}")


def gpu_flags(nvidia_gpus: str) -> list[str]:
    if sys.platform == "darwin":
        return [f"-DGGML_METAL={'ON' if platform.machine() == 'arm64' else 'OFF'}"]
    if not nvidia_gpus:
        return []
    if nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return ["-DGGML_CUDA=ON"] + ([] if os.name == "nt" else [f"-DCMAKE_CUDA_COMPILER={nvcc}"])
    say("There is an NVIDIA GPU but no nvcc, so the engine uses the CPU. Install the CUDA Toolkit and run this again.")
    return []


def processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return output("sysctl", "-n", "machdep.cpu.brand_string") or platform.processor()
    return "\n".join(sorted({line for line in lines if line.startswith(("model name", "flags", "Features"))}))


def find_or_build(engine: Engine) -> Path:
    """pip's own wheel cache ignores CMAKE_ARGS, so we keep one that doesn't."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llamaserve"
    folder = Path(os.environ.get("LLAMASERVE_CACHE_DIR") or cache).expanduser().absolute() / "wheels" / engine.key
    if not any(folder.glob("*.whl")):
        check_compiler()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as workspace:
            wheel = build(engine, Path(workspace), folder / "build.log")
            wheel.replace(folder / wheel.name)
    say(f"Using the engine in {folder}")
    return next(folder.glob("*.whl"))


def check_compiler() -> None:
    names = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    # macOS has a c++ that only offers to install the real one. On Windows, CMake finds Visual Studio by itself.
    if os.name != "nt" and not any(output(name, "--version") for name in names):
        sys.exit(
            "Building the engine needs a C++ compiler, and none was found. Install one:\n"
            "  Debian, Ubuntu   sudo apt install build-essential\n"
            "  Fedora           sudo dnf install gcc-c++\n"
            "  macOS            xcode-select --install\n"
            "Or use a prebuilt engine, as docs/install.md shows."
        )


def build(engine: Engine, workspace: Path, log: Path) -> Path:
    say(f"Building llama-cpp-python {engine.version} with {engine.flags}\nThis takes some minutes, once. Log: {log}")
    environment = os.environ | {"CMAKE_ARGS": engine.flags, "PYTHONUNBUFFERED": "1"}
    environment.pop("SOURCE_DATE_EPOCH", None)  # it turns off the processor's own instructions
    command = [*PIP, "wheel", "--verbose", "--no-cache-dir", "--no-deps", "--no-binary", "llama-cpp-python"]
    command += ["--wheel-dir", str(workspace), f"llama-cpp-python=={engine.version}"]
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        follow(pip.stdout or (), log)
    if pip.returncode:
        last_lines = "\n".join(log.read_text(encoding="utf-8").splitlines()[-30:])
        sys.exit(f"{last_lines}\n\nThe engine did not build; see {log}. docs/install.md shows a prebuilt one.")
    return next(workspace.glob("*.whl"))


def follow(lines: Iterable[str], log: Path) -> None:
    """Logs the build's output, and shows each twentieth of its progress."""
    start, shown = time.monotonic(), -1
    with log.open("w", encoding="utf-8", buffering=1) as file:
        for line in lines:
            file.write(line)
            # Ninja counts [12/345], and make [ 3%].
            if step := re.match(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ", line):
                percent = 100 * int(step[1]) // int(step[2] or 100)
                if percent // 5 != shown:
                    shown = percent // 5
                    say(f"  {percent:3}% compiled after {time.monotonic() - start:.0f} s")


def done(step: str) -> str:
    marker = VENV / f"{step}.done"
    return marker.read_text() if marker.exists() else ""


def mark_done(step: str, state: str) -> None:
    (VENV / f"{step}.done").write_text(state)


def run(*command: str) -> None:
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"Set-up failed at: {shlex.join(command)}")


def output(*command: str) -> str:
    """What the command prints; nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def say(message: str) -> None:
    print(message, flush=True)


if __name__ == "__main__":
    main()
