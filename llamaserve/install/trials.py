"""Runs generated models on an engine that need not be the one in use: to prove that it works, and to time it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.kernels import find_library
from llamaserve.core.machine.receipt import CPU
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import ALL_LAYERS, LoadOptions
from llamaserve.core.model.timing import Timing
from llamaserve.install.pip import InstallFailed
from llamaserve.registry.child import run_in_child
from llamaserve.registry.timing import time_load

_TEST_SECONDS = 180  # a driver may compile its kernels first
_TIMING_CONTEXT = 4096


def prove_engine(folder: Path | None, *, needs_gpu: bool) -> list[Device]:
    """Runs a tiny model on the engine in `folder`, or on the one in use, and returns the GPUs that it ran on."""
    from llamaserve.registry.tiny_model import write_tiny_model  # numpy is slow to import, and most set-ups do nothing

    if folder and not (folder / "llama_cpp/__init__.py").is_file():  # or else the child would test the old engine
        raise InstallFailed("Its wheel holds no engine.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        model = write_tiny_model(Path(scratch, "tiny.gguf"))
        return list(
            run_in_child(
                "llamaserve.llama.engine_check:run_test_model",
                model,
                needs_gpu,
                timeout=_TEST_SECONDS,
                environment=_environment(folder) if folder else None,
            )
        )


@contextmanager
def timing_model(parent: Path) -> Iterator[ModelFiles]:
    """Yields the model for `time_engine`. It is in a folder under `parent`, since the system's own may be in RAM."""
    from llamaserve.registry.tiny_model import write_timing_model

    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as scratch:
        yield ModelFiles.of(write_timing_model(Path(scratch, "timing.gguf")))


def time_engine(folder: Path, backend: str, model: ModelFiles) -> Timing:
    """Times the engine in `folder` on its GPU, or with the back end `CPU` on the processor and with our kernels."""
    layers, kernels = (0, find_library()) if backend == CPU else (ALL_LAYERS, None)
    options = LoadOptions(files=model, context=_TIMING_CONTEXT, gpu_layers=layers, kernels=kernels)
    return time_load(backend, options, environment=_environment(folder))


def _environment(folder: Path) -> dict[str, str]:
    """Returns the variables with which a child process imports the engine in `folder`."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
    environment.pop("LLAMA_CPP_LIB_PATH", None)
    return environment
