"""Tells what the engine was built with, and whether it runs a model. Both run in a child process."""

from contextlib import closing
from pathlib import Path

import llama_cpp
import numpy as np

from llamaserve.core.errors import EngineBroken
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.engine import Build
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import ALL_LAYERS, LoadOptions
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.devices import engine_features, list_devices
from llamaserve.llama.loading.model import load
from llamaserve.scheduler.backend import Span

_PROMPT = list(range(3, 43))  # long enough for the prefill kernels
_LEAST_AGREEMENT = 0.98  # a cosine, chosen by hand; devices round differently


def describe_build() -> Build:
    return Build(llama_cpp.__version__, engine_features(), llama_cpp.llama_supports_rpc())


def run_test_model(model: Path, needs_gpu: bool) -> list[Device]:
    """Runs a model on the CPU and on the GPUs, checks that the results agree, and returns those GPUs.

    Many faults show only at the first decode, or only on one device. The CPU takes the layers that a GPU can't hold.
    """
    on_cpu, devices = _unit_logits(model, 0), list_devices(())
    if needs_gpu and not devices:
        raise EngineBroken("It finds no GPU. Check that the GPU's driver is installed and up to date.")
    on_gpu = _unit_logits(model, ALL_LAYERS) if devices else on_cpu
    if not on_cpu @ on_gpu >= _LEAST_AGREEMENT:  # written so that NaN fails
        raise EngineBroken("It computes wrong results. If it uses a GPU, update the driver.")
    return devices


def _unit_logits(model: Path, gpu_layers: int) -> np.ndarray:
    """Returns the logits after a prefill and one decode step, scaled to length 1."""
    with closing(load(LoadOptions(files=ModelFiles.of(model), context=256, gpu_layers=gpu_layers))) as loaded:
        if gpu_layers and not any(loaded.report.device_buffers.values()):
            raise EngineBroken("It puts nothing on the GPU.")
        backend = LlamaBackend(loaded)
        backend.decode([Span(slot=0, start=0, tokens=_PROMPT, n_logits=1)])
        backend.decode([Span(slot=0, start=len(_PROMPT), tokens=_PROMPT[:1], n_logits=1)])
        logits = backend.logits(0)
        return np.asarray(logits / np.linalg.norm(logits))
