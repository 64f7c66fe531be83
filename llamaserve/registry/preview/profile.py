"""Works out from a model's shape and its file's size what a dry load would measure. Pure functions."""

from collections import defaultdict

from llamaserve.core.model.info import ModelInfo, VocabularyInfo
from llamaserve.core.model.memory_profile import Cache, ContextCosts, DraftCosts, MemoryProfile, Weights, auto_context
from llamaserve.core.model.plan import BATCH, padded
from llamaserve.core.model.spec import KvType, ModelSpec
from llamaserve.registry.preview.remote import RemoteModel
from llamaserve.registry.preview.shape import Shape, of_block

# The bytes of one value in each of the engine's types.
_KV_BYTES: dict[KvType, float] = {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}
_F32_BYTES, _MASK_BYTES, _Q6_K_BYTES, _MXFP4_BYTES = 4, 2, 210 / 256, 17 / 32
# As the worker sets up its contexts.
_OUTPUTS, _DRAFT_CONTEXT = 64, 4096
_LARGE_CONTEXT = 32768  # as in a dry load
_MOST_SHARE = 0.97  # of the parameters that experts or embeddings may be, should the shape not suit the file


def estimate_profile(model: RemoteModel, spec: ModelSpec) -> MemoryProfile:
    shape = model.shape
    kind = "embedding" if spec.pooling else shape.kind
    info = ModelInfo(
        shape.architecture,
        kind,
        shape.context_length,
        VocabularyInfo(shape.vocab_size, {}),
        parameters=model.parameters,
        quantization=model.quant,
        file_bytes=model.weights,
        pooling="mean" if kind == "embedding" else None,  # which one it is makes no difference to the memory
    )
    if kind == "chat":
        small, large = BATCH, _LARGE_CONTEXT
        compute = (small, _compute_bytes(shape, BATCH, small)), (large, _compute_bytes(shape, BATCH, large))
    else:  # a whole input is one batch
        large = padded(auto_context(info))
        small, outputs = min(BATCH, large), _OUTPUTS * shape.vocab_size * _F32_BYTES
        compute = (
            (small, _compute_bytes(shape, small, small) + outputs),
            (large, _compute_bytes(shape, large, large) + outputs),
        )
    contexts = {kv: ContextCosts(_caches(shape, size, spec.parallel), compute) for kv, size in _KV_BYTES.items()}
    return MemoryProfile(info, _weights(model), contexts)


def estimate_drafter(model: RemoteModel) -> DraftCosts:
    """Returns the costs of the model's MTP head, which is a file of its own or else one more block."""
    shape = model.shape
    own = model.head or _weights(model).layers[0] + _DRAFT_CONTEXT * max(map(shape.kv_values, shape.blocks)) * 2
    return DraftCosts(is_head=True, bytes=own + _compute_bytes(shape, BATCH, _DRAFT_CONTEXT))


def _weights(model: RemoteModel) -> Weights:
    """Shares the file's bytes among the experts, the embeddings and the rest of the blocks, by their parameters."""
    shape = model.shape
    average = model.weights / model.parameters
    expert_parameters = [shape.expert_parameters(block) for block in shape.blocks]
    scale = min(_MOST_SHARE * model.parameters / max(sum(expert_parameters), 1), 1)
    # MXFP4 is for experts only. The rest of such a file has more bits.
    expert_bytes = min(_MXFP4_BYTES, average) if "MXFP4" in model.quant else average
    experts = [round(count * scale * expert_bytes) for count in expert_parameters]
    rest = model.weights - sum(experts)
    average = rest / (model.parameters - scale * sum(expert_parameters))

    # Quants keep the output layer at Q6_K or better.
    output = 0 if shape.is_encoder else shape.embedding_parameters * max(average, _Q6_K_BYTES)
    is_tied = shape.is_tied and not shape.is_encoder
    tied, output = (output, 0) if is_tied else (0, output)
    per_layer_inputs = shape.vocab_size * len(shape.blocks) * shape.embedding_length_per_layer_input
    inputs = (tied or shape.embedding_parameters * average) + per_layer_inputs * average
    scale = min(_MOST_SHARE * rest / (inputs + output), 1)
    block = round((rest - scale * (inputs + output)) / shape.block_count)

    head = [0] * (shape.block_count - len(shape.blocks))  # as in a dry load, an MTP head's blocks count for nothing
    layers = *(block + size for size in experts), *head, round(scale * output)
    return Weights(round(scale * inputs), layers, (*experts, *head, 0), round(scale * tied))


def _caches(shape: Shape, value_bytes: float, parallel: int) -> tuple[Cache, ...]:
    """Returns one cache for each kind of block that has one: with full attention, a window, or a recurrent state."""
    window_cells = padded(shape.sliding_window * parallel + BATCH)
    blocks: dict[tuple[float, int | None], list[int]] = defaultdict(list)  # by a cell's bytes and the most cells
    for block in shape.blocks:
        if shape.is_recurrent(block):
            blocks[shape.state_values * _F32_BYTES, parallel].append(block)
        elif values := shape.kv_values(block):
            blocks[values * value_bytes, window_cells if shape.has_window(block) else None].append(block)
    return tuple(Cache(tuple(layers), *sizes) for sizes, layers in blocks.items())


def _compute_bytes(shape: Shape, batch: int, context: int) -> int:
    """Returns the working memory of one step: the activations of the widest block, and the attention mask.

    A token holds three feed-forward vectors and five of the model's width. Those counts are fitted to dry loads.
    """
    experts = shape.expert_used_count
    feed_forward = max(
        max(of_block(shape.feed_forward_length, block), experts * of_block(shape.expert_feed_forward_length, block))
        for block in shape.blocks
    )
    values = 3 * feed_forward + (5 + experts) * shape.embedding_length
    return batch * (values * _F32_BYTES + context * _MASK_BYTES)
