"""LoRA adapters. Each is loaded for the first job that names it, and stays for as long as the model."""

import ctypes
import os
from collections.abc import Iterable
from typing import Any

import llama_cpp

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import ModelFiles
from llamaserve.core.jobs import ScaledAdapter
from llamaserve.llama.loading.header import read_header
from llamaserve.llama.loading.model import LoadedModel
from llamaserve.llama.log import listen
from llamaserve.llama.log_patterns import raise_if_out_of_memory
from llamaserve.scheduler.tokens import AdapterSet


def adapter_set(adapters: Iterable[ScaledAdapter]) -> AdapterSet:
    """Returns the adapters sorted, with repeats added up and those of scale 0 left out, so equal sets share a cache."""
    scales: dict[bytes, float] = {}
    for adapter in adapters:
        scales[adapter.digest] = scales.get(adapter.digest, 0) + adapter.scale
    return tuple(sorted((digest, scale) for digest, scale in scales.items() if scale))


class Adapters:
    """One model's loaded adapters. It belongs on the thread that runs the steps."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._pointers: dict[bytes, Any] = {}
        self._in_use: AdapterSet = ()

    def load(self, adapter: ScaledAdapter) -> None:
        header = read_header(ModelFiles.of(adapter.path))
        if header.get("adapter.type", str) != "lora":
            raise BadModelFile(
                f"{adapter.path} is not a LoRA adapter. List a model under `path`, not under `adapters`."
            )
        if "adapter.alora.invocation_tokens" in header.metadata:
            raise BadModelFile(f"{adapter.path} is an activated LoRA, which is not supported. Use a plain one.")
        with listen() as log:
            pointer = llama_cpp.llama_adapter_lora_init(self._loaded.model, os.fsencode(adapter.path))
        if not pointer:
            raise_if_out_of_memory(log, "adapter")
            raise BadModelFile(
                f"The adapter {adapter.path} does not fit {self._loaded.options.files.path.name}: it was made for "
                f"another model ({log.reason}). Give it the base model that it was trained on."
            )
        self._pointers[adapter.digest] = pointer

    def use(self, adapters: AdapterSet) -> None:
        """Applies these loaded adapters to the whole context, from the next step on."""
        if adapters != self._in_use:
            loaded = [self._pointers[digest] for digest, _ in adapters]
            pointers = (llama_cpp.llama_adapter_lora_p_ctypes * len(adapters))(*loaded)
            scales = (ctypes.c_float * len(adapters))(*(scale for _, scale in adapters))
            llama_cpp.llama_set_adapters_lora(self._loaded.context, pointers, len(adapters), scales)
            self._in_use = adapters
