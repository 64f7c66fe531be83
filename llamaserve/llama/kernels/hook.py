"""Makes a llama.cpp context run its attention and its quantized matrix products on our kernels."""

import ctypes
from ctypes import c_bool, c_int, c_size_t, c_void_p
from pathlib import Path

import llama_cpp
import numpy as np

from llamaserve.core.machine.cores import usable_cores
from llamaserve.llama import native
from llamaserve.llama.loading.devices import ACCELERATOR, local_devices

_ALIGNMENT = 64


class KernelHook:
    """The kernels and their scratch memory, for one context. It must live as long as that context."""

    def __init__(self, path: Path, threads: int) -> None:
        self._library = library = ctypes.CDLL(str(path))
        library.kernels_workspace_size.restype = c_size_t
        library.kernels_workspace_init.argtypes = c_void_p, c_int, c_bool, c_void_p
        library.kernels_nodes_run.argtypes = (c_void_p,)

        threads = min(threads, usable_cores())  # as the plan counts. Any further thread skips attention.
        self.workspace_bytes: int = library.kernels_workspace_size(threads) + _ALIGNMENT
        self._memory = np.zeros(self.workspace_bytes, np.uint8)
        address = self._memory.ctypes.data
        self._workspace = address + -address % _ALIGNMENT
        is_host = native.declare("ggml_backend_buffer_is_host", c_bool, c_void_p)
        # A BLAS back end takes products in host memory too, and would abort on a node of ours.
        has_matmul = not local_devices(ACCELERATOR)
        library.kernels_workspace_init(self._workspace, threads, has_matmul, ctypes.cast(is_host, c_void_p))

    def attach(self, params: llama_cpp.llama_context_params) -> None:
        params.cb_eval = ctypes.cast(self._library.kernels_hook, llama_cpp.ggml_backend_sched_eval_callback)
        params.cb_eval_user_data = c_void_p(self._workspace)

    @property
    def nodes_run(self) -> int:
        """How many nodes the kernels have computed. Those that they do not cover stay with the engine."""
        return int(self._library.kernels_nodes_run(self._workspace))
