"""Works out from a repo's config.json what its safetensors would be converted to. Pure functions."""

from llamaserve.registry.convert.config import BertConfig, Idefics3Config, LlamaConfig
from llamaserve.registry.preview.remote import RemoteModel
from llamaserve.registry.preview.shape import Shape
from llamaserve.registry.repo import RepoRef

_PARAMETER_BYTES = {"F16": 2, "Q8_0": 34 / 32, "Q4_K_M": 0.62, "Q4_0": 0.6}  # the last two as conversions turn out


def estimate_conversion(ref: RepoRef, config: LlamaConfig | BertConfig, download_bytes: int) -> RemoteModel:
    quant, parameters = ref.quant or config.default_quant, _count_parameters(config)
    vision_parameters = _count_vision_parameters(config) if isinstance(config, Idefics3Config) else 0
    return RemoteModel(
        hf=str(ref),
        quant=quant,
        parameters=parameters,
        shape=_shape_of(config),
        weights=round(parameters * _PARAMETER_BYTES[quant]),
        projector=round(vision_parameters * _PARAMETER_BYTES["F16"]),
        safetensors=download_bytes,
    )


def _shape_of(config: LlamaConfig | BertConfig) -> Shape:
    shape = Shape(
        architecture="bert" if isinstance(config, BertConfig) else config.architecture,
        block_count=config.num_hidden_layers,
        context_length=config.context,
        embedding_length=config.hidden_size,
        vocab_size=config.vocab_size,
        feed_forward_length=config.intermediate_size,
        head_count=config.num_attention_heads,
    )
    if isinstance(config, BertConfig):
        return shape.model_copy(update={"kind": "rerank" if config.reranks else "embedding", "is_encoder": True})
    own = {"head_count_kv": config.kv_heads, "key_length": config.head_size, "is_tied": config.tie_word_embeddings}
    return shape.model_copy(update=own)


def _count_parameters(config: LlamaConfig | BertConfig) -> int:
    width, feed_forward, table = config.hidden_size, config.intermediate_size, config.vocab_size * config.hidden_size
    if isinstance(config, BertConfig):
        return table + config.num_hidden_layers * width * (4 * width + 2 * feed_forward)
    attention = 2 * (config.num_attention_heads + config.kv_heads) * config.head_size
    tables = table if config.tie_word_embeddings else 2 * table
    return tables + config.num_hidden_layers * width * (attention + 3 * feed_forward)


def _count_vision_parameters(config: Idefics3Config) -> int:
    vision = config.vision_config
    blocks = vision.num_hidden_layers * (4 * vision.hidden_size + 2 * vision.intermediate_size)
    return vision.hidden_size * (blocks + config.scale_factor**2 * config.hidden_size)
