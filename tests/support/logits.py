"""One forward pass of a tiny model on the bare engine."""

import ctypes
import os

import llama_cpp
import numpy as np

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.loading.model import load

TOKENS = list(range(40, 88))


def last_logits(path, adapter=None):
    model = load(LoadOptions(files=ModelFiles.of(path), context=64), threads=1)
    weights = llama_cpp.llama_get_model(model.context)
    if adapter:
        loaded = llama_cpp.llama_adapter_lora_init(weights, os.fsencode(adapter))
        assert loaded
        adapters, scales = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(loaded), (ctypes.c_float * 1)(1)
        assert llama_cpp.llama_set_adapters_lora(model.context, adapters, 1, scales) == 0
    tokens = (llama_cpp.llama_token * len(TOKENS))(*TOKENS)
    assert llama_cpp.llama_decode(model.context, llama_cpp.llama_batch_get_one(tokens, len(TOKENS))) == 0
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(weights))
    return np.array(llama_cpp.llama_get_logits_ith(model.context, -1)[:size])
