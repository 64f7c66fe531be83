"""Loads the engine's libraries, and those of CUDA before them."""

import ctypes
import importlib
import os
import sys
from pathlib import Path

from llamaserve.core.machine.engine import IMPORT_FAILED, engine_package, gpu_backends, pinned_version
from llamaserve.core.machine.gpus import is_intel_mac
from llamaserve.core.machine.visual_cpp import why_no_runtime

_CUDA_LIBRARIES = "cudart", "cublasLt", "cublas"  # each needs those before it


def import_engine() -> None:
    """Imports the bindings and checks their version. Any failure becomes one ImportError."""
    _set_variables()
    try:
        package = engine_package()
        if package and "cuda" in gpu_backends():
            for path in _cuda_libraries(package.parent):
                ctypes.CDLL(str(path))
        _check_version(importlib.import_module("llama_cpp").__version__)
        importlib.import_module("llamaserve.llama.native")
    except Exception as error:  # the front knows these words, and so does not blame the model
        reason = why_no_runtime() or " ".join(str(error).split()) or type(error).__name__
        raise ImportError(f"{IMPORT_FAILED}: {reason}") from None


def _set_variables() -> None:
    """Corrects the environment variables that the engine and its bindings read as they load."""
    if is_intel_mac():  # a build for macOS has Metal whatever its flags say
        os.environ.setdefault("GGML_METAL_DEVICES", "0")
    # The bindings fail on Windows if a toolkit that was removed has left its variable behind.
    for name in ("CUDA_PATH", "HIP_PATH"):
        if name in os.environ and sys.platform == "win32" and not _is_toolkit(Path(os.environ[name])):
            del os.environ[name]


def _is_toolkit(folder: Path) -> bool:
    return folder.is_absolute() and all((folder / name).is_dir() for name in ("bin", "lib"))


def _check_version(version: str) -> None:
    """Refuses another version, since it may lay out its structs or word its log in another way."""
    if version.partition("+")[0] != pinned_version():
        raise ImportError(f"it is llama-cpp-python {version}, and llamaserve needs version {pinned_version()}")


def _cuda_libraries(folder: Path) -> list[Path]:
    """Returns the CUDA libraries of NVIDIA's pip packages. The engine needs them, but the loader won't find them."""
    pattern = "{}64_*.dll" if sys.platform == "win32" else "lib{}.so.*"
    return [path for name in _CUDA_LIBRARIES for path in sorted(folder.glob(f"nvidia/**/{pattern.format(name)}"))]
