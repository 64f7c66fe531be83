"""Proves an engine by running a model. Many faults show only at the first decode, or only on one device."""

from contextlib import closing
from pathlib import Path

import numpy as np

from llamaserve.core.errors import EngineBroken
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.devices import list_devices
from llamaserve.llama.loading.model import load
from llamaserve.scheduler.backend import Span

_ALL_LAYERS = 999
_PROMPT = list(range(3, 43))  # long enough for the kernels that read prompts
_LEAST_AGREEMENT = 0.98  # a cosine; devices round differently


def prove(model: Path, needs_gpu: bool) -> list[Device]:
    """Returns the GPUs that it ran on. It also runs on the CPU, which takes the layers that a GPU has no room for."""
    on_cpu, devices = _logits(model, 0), list_devices(())
    if needs_gpu and not devices:
        raise EngineBroken("It finds no GPU. Check that the GPU's driver is installed and up to date.")
    on_gpu = _logits(model, _ALL_LAYERS) if devices else on_cpu
    if not on_cpu @ on_gpu >= _LEAST_AGREEMENT:  # written so that NaN fails
        raise EngineBroken("It computes wrong results. If it uses a GPU, update the driver.")
    return devices


def _logits(model: Path, gpu_layers: int) -> np.ndarray:
    """After a prompt and one more token, scaled to length 1."""
    with closing(load(LoadOptions(files=ModelFiles.of(model), context=256, gpu_layers=gpu_layers))) as loaded:
        if gpu_layers and not any(loaded.report.device_buffers.values()):
            raise EngineBroken("It puts nothing on the GPU.")
        backend = LlamaBackend(loaded)
        backend.decode([Span(0, 0, _PROMPT, 1)])
        backend.decode([Span(0, len(_PROMPT), _PROMPT[:1], 1)])
        logits = backend.logits(0)
        return np.asarray(logits / np.linalg.norm(logits))
