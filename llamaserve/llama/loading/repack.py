"""Decides whether the engine should repack a model's weights for the CPU.

Repacking rearranges some quantization types for the engine's faster kernels. It slows a load, and keeps the weights
from our kernels and from the engine's tiled K-quant kernel, which read the file's own layout. On x86 those are faster
for a prompt. The engine has one switch for all of a model's tensors, so the choice goes by which kind has more bytes.
"""

import re
from collections.abc import Collection

import llama_cpp

from llamaserve.core.model.memory_profile import EXPERT_TENSORS
from llamaserve.llama.loading.header import Header

# The types that the engine repacks on x86.
_ONLY_FAST_REPACKED = llama_cpp.GGML_TYPE_Q4_0, llama_cpp.GGML_TYPE_IQ4_NL, llama_cpp.GGML_TYPE_MXFP4
_HAS_TILED_KERNEL = llama_cpp.GGML_TYPE_Q4_K, llama_cpp.GGML_TYPE_Q2_K


def repack_pays(header: Header, features: Collection[str], *, has_our_kernels: bool) -> bool:
    """`features` are the instruction sets that the engine uses. Arm and AMX keep the engine's own choice."""
    if "AVX2" not in features or "AMX_INT8" in features:
        return True
    bytes_that_gain = bytes_that_lose = 0
    for name, size in header.tensors.items():
        kind, is_expert = header.tensor_types[name], re.search(EXPERT_TENSORS, name)
        if kind in _HAS_TILED_KERNEL or (kind == llama_cpp.GGML_TYPE_Q4_0 and has_our_kernels and not is_expert):
            bytes_that_lose += size
        elif kind in _ONLY_FAST_REPACKED:
            bytes_that_gain += size
    return bytes_that_gain > bytes_that_lose
