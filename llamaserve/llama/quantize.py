"""Quantises an F16 GGUF with the engine's own code."""

import concurrent.futures
import ctypes
import os
import shutil
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import llama_cpp

from llamaserve.core.errors import ModelUnavailable
from llamaserve.llama.log import listen
from llamaserve.llama.log_patterns import quantized_fraction

_BUFFER_BYTES = 2**29  # the engine's default of 8 GiB is more than many machines have


def quantize(source: Path, target: Path, quant: str, on_progress: Callable[[float], None]) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    params.max_buf_size = _BUFFER_BYTES
    source_path = os.fsencode(source.absolute())
    # On Windows the engine can't write to a path that is not ASCII, so it gets only the file's name.
    with chdir(target.parent), listen() as log, concurrent.futures.ThreadPoolExecutor(1) as thread:
        status = thread.submit(
            llama_cpp.llama_model_quantize, source_path, os.fsencode(target.name), ctypes.pointer(params)
        )
        # The engine reports its progress only in its log.
        while not status.done():
            concurrent.futures.wait([status], timeout=0.2)
            on_progress(quantized_fraction(log))
    if status.result() != 0:
        raise ModelUnavailable(
            f"Can't write the {quant} model: {log.reason}. The disk has {shutil.disk_usage(target.parent).free >> 20} "
            "MiB left. If that is too little, make room, or set LLAMASERVE_CACHE_DIR to another folder."
        )
    on_progress(1)
