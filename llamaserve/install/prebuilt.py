"""The engines that llama-cpp-python's maintainers publish, and which of them suit a GPU."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamaserve.core.machine.engine import pinned_version
from llamaserve.core.machine.gpus import Gpu, Version
from llamaserve.install import pip

INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_VERSIONS = (13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8)
_LEAST_CAPABILITY = {13: (7, 5), 12: (6, 0), 11: (6, 0)}
_USUAL_CUDA = 12, 4  # for a driver that does not say


@dataclass(frozen=True)
class Prebuilt:
    backend: str
    name: str  # of its folder in the index
    runtime: tuple[str, ...] = ()  # the packages on PyPI that it needs beside the driver

    def __str__(self) -> str:
        return f"the prebuilt {self.backend} engine" + ("" if self.name == self.backend else f" ({self.name})")

    def is_published(self) -> bool:
        return bool(pip.look_up(self._pip_settings(), "--only-binary=:all:"))

    def install_into(self, folder: Path, say: Callable[[str], None]) -> None:
        pip.install_into(folder, f"{pip.PACKAGE}=={pinned_version()}", settings=self._pip_settings())
        if self.runtime:
            try:
                pip.install_into(folder, *self.runtime)
            except pip.InstallFailed as error:
                say(f"{error.message}\nThe engine can still work if the CUDA Toolkit is installed.")

    def _pip_settings(self) -> dict[str, str]:
        index = os.environ.get("LLAMASERVE_ENGINE_INDEX", "").strip().rstrip("/") or INDEX
        return pip.only_from(f"{index}/{self.name}")


def prebuilt_for(backend: str, gpus: Sequence[Gpu]) -> list[Prebuilt]:
    """Returns a back end's engines, the best first. CUDA has none when the driver or the card is too old."""
    if backend == "rocm":
        return [Prebuilt(backend, "hip-radeon" if sys.platform == "win32" else "rocm72")]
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
