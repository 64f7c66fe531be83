"""Parses a repo's config.json, for the architectures that can be converted."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from llamaserve.registry.convert.refusals import unsupported

Size = Annotated[int, Field(gt=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0, lt=1e38)]  # a GGUF holds float32


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class RopeConfig(_Section):
    type: Literal["default", "linear", "yarn", "llama3"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    factor: Positive = 1
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    attention_factor: None = None  # the engine derives its own from `factor`


class TransformerConfig(_Section):
    architectures: list[str]
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(gt=0, le=512)]
    num_attention_heads: Size
    max_position_embeddings: Size
    eos_token_id: int | list[int] | None = None

    @property
    def context(self) -> int:
        return self.max_position_embeddings


class LlamaConfig(TransformerConfig):
    architecture: ClassVar[str] = "llama"  # the engine's name for it
    default_quant: ClassVar[str] = "Q8_0"
    text_root: ClassVar[str] = "model"  # the prefix of its tensors' names

    hidden_act: Literal["silu"] = "silu"
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000
    rope: RopeConfig | None = Field(None, validation_alias=AliasChoices("rope_parameters", "rope_scaling"))

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_base(self) -> float:
        return (self.rope and self.rope.rope_theta) or self.rope_theta


class SmolLM3Config(LlamaConfig):
    """A Llama in which every fourth layer has no RoPE. The defaults are those of Transformers."""

    architecture: ClassVar[str] = "smollm3"

    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    rope_theta: Positive = 2_000_000
    no_rope_layer_interval: Size = 4
    no_rope_layers: list[int] | None = None  # despite the name, 1 marks a layer that has RoPE
    # The engine has none of these for this architecture.
    use_sliding_window: Literal[False] = False
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def layers_without_rope(self) -> list[int]:
        """Returns the numbers of the layers that have no RoPE, counted from 1."""
        if self.no_rope_layers is None:
            return list(range(self.no_rope_layer_interval, self.num_hidden_layers + 1, self.no_rope_layer_interval))
        flags = self.no_rope_layers[: self.num_hidden_layers]
        return [layer for layer, has_rope in enumerate(flags, start=1) if not has_rope]


class VisionConfig(_Section):
    """A SigLIP vision encoder. The defaults are those of Transformers, which leaves them out of the file."""

    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Annotated[int, Field(gt=0, le=512)] = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Positive = 1e-6


class Idefics3Config(LlamaConfig):
    """SmolVLM: a Llama, whose keys the file has under `text_config`, and a vision encoder."""

    text_root: ClassVar[str] = "model.text_model"

    model_type: Literal["llama"] = "llama"
    vision_config: VisionConfig
    scale_factor: Size = 2
    num_attention_heads: Size = 32


class BertConfig(TransformerConfig):
    default_quant: ClassVar[str] = "F16"  # these are small, and quantising would move every vector and score
    root: ClassVar[str] = "bert."  # the prefix of its tensors' names, in a model that has a classifier
    head: ClassVar[tuple[str, str]] = "bert.pooler.dense", "classifier"  # the classifier's two layers

    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Size = 2
    id2label: dict[str, str] = {}

    @property
    def reranks(self) -> bool:
        return self.architectures[0].endswith("ForSequenceClassification")

    @property
    def first_position(self) -> int:
        """The row of the position table that the first token takes."""
        return 0

    @property
    def context(self) -> int:
        return self.max_position_embeddings - self.first_position


class RobertaConfig(BertConfig):
    """XLM-RoBERTa: BERT with other names for its root and its head, whose positions start after the padding's id."""

    root: ClassVar[str] = "roberta."
    head: ClassVar[tuple[str, str]] = "classifier.dense", "classifier.out_proj"

    pad_token_id: Annotated[int, Field(ge=0)] = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


_ARCHITECTURES: Mapping[str, type[LlamaConfig | BertConfig]] = {
    "LlamaForCausalLM": LlamaConfig,
    "SmolLM3ForCausalLM": SmolLM3Config,
    "BertModel": BertConfig,
    "BertForMaskedLM": BertConfig,
    "BertForSequenceClassification": BertConfig,
    "XLMRobertaModel": RobertaConfig,
    "XLMRobertaForMaskedLM": RobertaConfig,
    "XLMRobertaForSequenceClassification": RobertaConfig,
}
_VISION_ARCHITECTURES = "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"


def parse_config(raw: object) -> LlamaConfig | BertConfig:
    """Returns the config of the architecture that config.json names, or raises why it can't be converted."""
    match raw:
        case {"quantization_config": dict()}:
            raise unsupported("its weights are already quantised for another engine")
        case {"architectures": [str(name), *_], "text_config": dict(text), **rest} if name in _VISION_ARCHITECTURES:
            config = _validate(Idefics3Config, rest | text | {"architectures": [name], "eos_token_id": None})
        case {"architectures": [str(name), *_]} if name in _ARCHITECTURES:
            config = _validate(_ARCHITECTURES[name], raw)
        case {"architectures": [str(name), *_]}:
            known = "Llama, SmolLM3, SmolVLM, BERT and XLM-RoBERTa"
            raise unsupported(f"its architecture is {name!r:.80}, and only {known} are converted")
        case _:
            raise unsupported("its config.json names no architecture")
    if isinstance(config, BertConfig) and config.reranks and len(config.id2label) != 1:
        raise unsupported("it is a classifier with several labels, where a reranker gives one score")
    if config.context < 1:
        raise unsupported("its pad_token_id is beyond its max_position_embeddings")
    if isinstance(config, LlamaConfig) and config.head_size % 2:
        raise unsupported("its attention heads have an odd size, which RoPE can't rotate")
    every_fourth = list(range(4, config.num_hidden_layers + 1, 4))  # fixed in the engine; no GGUF key changes it
    if isinstance(config, SmolLM3Config) and config.layers_without_rope != every_fourth:
        raise unsupported("its layers without RoPE are not every fourth one, as the engine expects of SmolLM3")
    return config


def _validate(kind: type[LlamaConfig | BertConfig], raw: object) -> LlamaConfig | BertConfig:
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise unsupported(f"its config.json has no {key}") from None
        raise unsupported(f"its config.json sets {key} to {first['input']!r:.80} ({first['msg']})") from None
