"""Loads the engine's libraries, and those of CUDA before them."""

import ctypes
import importlib
import sys
from pathlib import Path

from llamaserve.core.machine.engine import IMPORT_FAILED, engine_package, gpu_backends, pinned_version

_CUDA_LIBRARIES = "cudart", "cublasLt", "cublas"  # each needs those before it


def load_engine() -> None:
    try:
        if (package := engine_package()) and "cuda" in gpu_backends():
            for path in cuda_libraries(package.parent):
                ctypes.CDLL(str(path))
        _check_version(importlib.import_module("llama_cpp").__version__)
        importlib.import_module("llamaserve.llama.native")
    except Exception as error:  # the front knows these words, and so does not blame the model
        raise ImportError(f"{IMPORT_FAILED}: {' '.join(str(error).split()) or type(error).__name__}") from None


def _check_version(version: str) -> None:
    """Refuses another version, since it may lay out its structs or word its log in another way."""
    if version.partition("+")[0] != pinned_version():
        raise ImportError(f"it is llama-cpp-python {version}, and llamaserve needs version {pinned_version()}")


def cuda_libraries(folder: Path) -> list[Path]:
    """A CUDA engine holds none of these. NVIDIA's packages do, in a place where the system's loader does not look."""
    pattern = "{}64_*.dll" if sys.platform == "win32" else "lib{}.so.*"
    return [path for name in _CUDA_LIBRARIES for path in sorted(folder.glob(f"nvidia/**/{pattern.format(name)}"))]
