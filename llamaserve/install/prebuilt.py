"""The engines that llama-cpp-python's maintainers publish, and which of them suit a GPU."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from llamaserve.core.machine.engine import pinned_version
from llamaserve.core.machine.gpus import Gpu, Version, is_intel_mac
from llamaserve.core.units import format_size
from llamaserve.install import pip
from llamaserve.install.compiled import find_nvcc

INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_VERSIONS = (13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8)
_LEAST_CAPABILITY = {13: (7, 5), 12: (6, 0), 11: (6, 0)}
_USUAL_CUDA = 12, 4  # for a driver that does not say
_ROOM_FOR_A_BYTE = 5  # the wheel, what it unpacks to, and CUDA's libraries. An estimate, from the CUDA wheel's parts.
_UNUSED_FOLDERS = "lib", "lib64", "bin"  # further copies of the libraries


class NotPublished(pip.InstallFailed):
    """The index has no such wheel, so nothing was downloaded."""


@dataclass(frozen=True)
class Prebuilt:
    backend: str
    name: str  # of its folder in the index
    runtime: tuple[str, ...] = ()  # the packages on PyPI that it needs beside the driver

    def __str__(self) -> str:
        return f"the prebuilt {self.backend} engine" + ("" if self.name == self.backend else f" ({self.name})")

    def install_into(self, folder: Path, say: Callable[[str], None]) -> None:
        links = pip.look_up(self._pip_settings(), "--only-binary=:all:")
        if not links:
            raise NotPublished(
                f"The index has no wheel of version {pinned_version()} for {_this_system(self.backend)}."
            )
        size = _download_size(links[0])
        _check_room(folder.parent, size)
        say(f"Trying {self}" + (f", a download of {format_size(size)} ..." if size else " ..."))
        pip.install_into(folder, f"{pip.PACKAGE}=={pinned_version()}", settings=self._pip_settings())
        for name in _UNUSED_FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        if self.runtime:
            try:
                pip.install_into(folder, *self.runtime)
            except pip.InstallFailed as error:
                if isinstance(error, pip.Postponed) and not find_nvcc():
                    raise
                say(f"{error.message}\nThe engine can still work if the CUDA Toolkit is installed.")

    def _pip_settings(self) -> dict[str, str]:
        index = os.environ.get("LLAMASERVE_ENGINE_INDEX", "").strip().rstrip("/") or INDEX
        return pip.only_from(f"{index}/{self.name}")


def prebuilt_for(backend: str, gpus: Sequence[Gpu]) -> list[Prebuilt]:
    """Returns a back end's engines, the best first. CUDA has none when the driver or the card is too old."""
    if backend == "rocm":
        return [Prebuilt(backend, "hip-radeon" if sys.platform == "win32" else "rocm72")]
    if backend == "cpu" and sys.platform == "win32":
        # The CPU wheel needs the instructions of the machine that built it. Vulkan's needs only AVX2.
        return [Prebuilt(backend, backend), Prebuilt(backend, "vulkan")]
    if backend != "cuda":
        return [Prebuilt(backend, backend)]
    driver = next((gpu.cuda for gpu in gpus if gpu.cuda), _USUAL_CUDA)
    capability = min((gpu.capability for gpu in gpus if gpu.capability), default=_LEAST_CAPABILITY[12])
    return [
        _cuda_engine(cuda) for cuda in _CUDA_VERSIONS if cuda <= driver and capability >= _LEAST_CAPABILITY[cuda[0]]
    ]


def _cuda_engine(version: Version) -> Prebuilt:
    major, minor = version
    suffix = f"-cu{major}" if major < 13 else ""
    runtime = tuple(f"nvidia-{name}{suffix}=={major}.*" for name in ("cuda-runtime", "cublas"))
    return Prebuilt("cuda", f"cu{major}{minor}", runtime)


def _download_size(link: str) -> int:
    """Returns the bytes of the file at this address, or 0 if its server does not say."""
    with suppress(OSError, ValueError, HTTPException), urlopen(Request(link, method="HEAD"), timeout=10) as response:
        return int(response.headers.get("Content-Length", 0))
    return 0


def _check_room(folder: Path, download_size: int) -> None:
    needed, free = _ROOM_FOR_A_BYTE * download_size, shutil.disk_usage(folder).free
    if free < needed:
        raise pip.Postponed(
            f"It is a download of {format_size(download_size)} that needs {format_size(needed)} to unpack, and the "
            f"disk of {folder} has {format_size(free)} free. Free some room there."
        )


def _this_system(backend: str) -> str:
    """Returns words for this system, which name what rules a wheel out if that is known."""
    system, machine = platform.system(), platform.machine().lower()
    if is_intel_mac():
        return "an Intel Mac. On Apple silicon, use a Python that is built for arm64"
    if system == "Windows" and machine == "arm64":
        return "Windows on Arm"
    if system == "Linux" and backend == "cuda":
        return "this system. CUDA wheels need an x86-64 processor and glibc 2.35 or later"
    return "this system"
