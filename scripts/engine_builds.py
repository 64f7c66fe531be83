"""What the checks under Wine and on lavapipe share: their tools, and builds of the engine that are made once."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from llamaserve.core.machine.engine import pinned_version
from llamaserve.core.machine.facts import output
from llamaserve.install.compiled import digest, unpack_source
from scripts.published_models import CACHE

_FLAGS = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DGGML_OPENMP=OFF", "-DGGML_NATIVE=OFF"]
_FLAGS += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "SERVER", "APP")]
_FLAGS += [f"-DGGML_{instructions}=ON" for instructions in ("AVX", "AVX2", "FMA", "F16C")]


def run(*command: object, **options: object) -> None:
    if subprocess.call([str(part) for part in command], **options):
        sys.exit(f"This failed: {' '.join(map(str, command))}")


def need_debian_packages(*names: str) -> None:
    missing = [name for name in names if "ok installed" not in output("dpkg-query", "-Wf", "${Status}", name)]
    if missing and (os.geteuid() or not shutil.which("apt-get")):
        sys.exit(f"This check runs on Debian or Ubuntu, after: sudo apt install {' '.join(missing)}")
    if missing:
        run("apt-get", "update", "-q")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "install", "-qy", "--no-install-recommends", *missing, env=environment)


def from_conda_forge(folder: Path, *arguments: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit("This check needs micromamba: https://mamba.readthedocs.io/en/latest/installation.html")
    run("micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", folder, *arguments)


def cached(name: str, *inputs: object) -> Path:
    """A folder outside the clone, which is new whenever the engine's version or an input is."""
    return CACHE / f"{name}-{pinned_version()}-{digest(repr((_FLAGS, inputs)))}"


@contextmanager
def built(target: str, flags: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yields the bindings' package, and the folder that holds the target's libraries."""
    print(f"Compiling {target}, once. This takes several minutes.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        source, build = unpack_source(Path(scratch)), Path(scratch, "build")
        run("cmake", "--log-level=WARNING", "-S", source / "vendor/llama.cpp", "-B", build, *_FLAGS, *flags)
        run("cmake", "--build", build, "--target", target, "--parallel", os.cpu_count(), "--", "--quiet")
        yield source / "llama_cpp", build / "bin"
