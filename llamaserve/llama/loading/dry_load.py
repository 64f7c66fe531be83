"""Asks the engine what a model would cost, without reading its weights."""

import re
from dataclasses import replace

import llama_cpp

from llamaserve.core.errors import EngineBroken, ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import (
    EXPERT_TENSORS,
    FEED_FORWARD_TENSORS,
    ContextCosts,
    MeasuredPlan,
    MemoryProfile,
    Weights,
    auto_context,
)
from llamaserve.core.model.plan import BATCH, LoadOptions, padded
from llamaserve.core.model.spec import KvType, Pooling
from llamaserve.llama.loading import rope
from llamaserve.llama.loading.describe import describe_open
from llamaserve.llama.loading.devices import name_of
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.model import Model, claim_devices, open_context, open_model
from llamaserve.llama.log import listen
from llamaserve.llama.log_patterns import HOST, caches, compute_sizes

_LARGE_CONTEXT = 32768
_QUANTIZED: tuple[KvType, ...] = ("q8_0", "q4_0")


def profile(files: ModelFiles, parallel: int, pooling: Pooling | None = None) -> MemoryProfile:
    """Measures the file as what it says it is, or with `pooling` as an embedding model that pools that way."""
    header = read_header(files)
    options = LoadOptions(files=files, context=_LARGE_CONTEXT, parallel=parallel)
    with open_model(options, header, dry=True) as model:
        info = describe_open(files.path, model, header)
        if pooling:
            info = replace(info, kind="embedding", pooling=pooling)
        if info.kind != "chat":
            options = replace(options, kind=info.kind, pooling=info.pooling, context=padded(auto_context(info)))
        contexts: dict[KvType, ContextCosts] = {"f16": _context_costs(model, options)}
        for kv_cache in _QUANTIZED:
            try:
                contexts[kv_cache] = _context_costs(model, replace(options, kv_cache=kv_cache))
            except EngineBroken:
                raise
            except ModelUnavailable:
                continue  # the type's blocks must divide the model's heads
        return MemoryProfile(info, _weight_sizes(model, header), contexts)


def measure_plan(options: LoadOptions) -> MeasuredPlan:
    """Makes a dry load with exactly these options, on their devices, and returns its compute buffers."""
    header = read_header(options.files)
    with (
        claim_devices(options) as devices,
        listen() as log,
        open_model(options, header, devices, dry=True) as model,
        open_context(model, options),
    ):
        names = list(map(name_of, devices))
        compute = compute_sizes(log, names)
        return MeasuredPlan(
            {name: compute[name] for name in names}, compute[HOST], rope.sliding_window_notices(options.rope, log)
        )


def _context_costs(model: Model, options: LoadOptions) -> ContextCosts:
    """Opens a small and a large context, and reads from the log what each would allocate."""
    small, large = min(BATCH, options.context), options.context
    with listen() as log, open_context(model, replace(options, context=small)):
        low = compute_sizes(log)[HOST]
    with listen() as log, open_context(model, options) as context:
        high = compute_sizes(log)[HOST]
        found = caches(log, large, _block_count(model)) if llama_cpp.llama_get_memory(context) else ()
    return ContextCosts(found, ((small, low), (large, high)))


def _block_count(model: Model) -> int:
    return int(llama_cpp.llama_model_n_layer(model) + llama_cpp.llama_model_n_layer_nextn(model))


def _weight_sizes(model: Model, header: Header) -> Weights:
    """Sums the file's tensors by the layer that they belong to."""
    blocks, loaded_blocks = _block_count(model), llama_cpp.llama_model_n_layer(model)
    layers, experts, feed_forward = ([0] * (blocks + 1) for _ in range(3))
    inputs = 0
    for name, size in header.tensors.items():
        if block := re.match(r"(?:enc\.)?blk\.(\d+)\.", name):
            index = int(block[1])
            if index < loaded_blocks:  # the rest are an MTP head, which stays on disk
                layers[index] += size
                experts[index] += size if re.search(EXPERT_TENSORS, name) else 0
                feed_forward[index] += size if re.search(FEED_FORWARD_TENSORS, name) else 0
        elif name.startswith(("output", "cls")):
            layers[-1] += size
        else:
            inputs += size
    has_own_output = "output.weight" in header.tensors or header.get(".attention.causal", bool) is False
    tied = 0 if has_own_output else header.tensors.get("token_embd.weight", 0)
    return Weights(inputs, tuple(layers), tuple(experts), tied, tuple(feed_forward))
