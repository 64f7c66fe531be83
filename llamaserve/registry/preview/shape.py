"""The dimensions of a model, which decide its memory and its speed, and the three places that they come from."""

import math
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from llamaserve.core.model.info import ModelKind
from llamaserve.registry.gguf_file import RANK_POOLING, TOKEN_COUNT

Size = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[int, Field(gt=0, lt=2**31)]
PerBlock = Size | Annotated[tuple[Size, ...], Field(min_length=1)]

# In these architectures every nth block attends to the whole context, and the engine knows n without a key.
_WINDOW_PERIODS = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4, "gemma3n": 5, "gemma3": 6}
_USUAL_FULL_ATTENTION_INTERVAL = 4  # the engine's default for Qwen's hybrids
_MOST_TIED_PARAMETERS = 5e9  # Llama, Qwen and SmolLM tie their embeddings below this size, and Gemma at any


class Shape(BaseModel):
    """A model's dimensions. The fields from `block_count` on are named after the GGUF's keys."""

    model_config = ConfigDict(frozen=True)

    architecture: str
    kind: ModelKind = "chat"
    is_encoder: bool = False  # it has no KV cache and no output layer
    is_tied: bool = False  # its output layer is its input embedding
    block_count: int = Field(gt=0, le=512)  # the most that the engine takes
    context_length: Positive
    embedding_length: Positive
    vocab_size: Positive = 2**17
    feed_forward_length: PerBlock = 0
    head_count: PerBlock = 0
    head_count_kv: PerBlock | None = None
    key_length: Size | None = None
    value_length: Size | None = None
    key_length_mla: Size = 0  # with latent attention, the cache holds keys only
    sliding_window: Size = 0
    sliding_window_pattern: tuple[bool, ...] | Size = 0  # the blocks that have a window, or the period
    key_length_swa: Size | None = None
    shared_kv_layers: Size = 0  # the last blocks, which read the cache of earlier ones
    embedding_length_per_layer_input: Size = 0
    full_attention_interval: Size = 0
    ssm_conv_kernel: Size = 0
    ssm_inner_size: Size = 0
    ssm_state_size: Size = 0
    ssm_group_count: Size = 0
    expert_count: Size = 0
    expert_used_count: Size = 0
    expert_feed_forward_length: PerBlock = 0
    leading_dense_block_count: Size = 0
    nextn_predict_layers: Size = 0  # the last blocks, which are an MTP head

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, object], parameters: int) -> Self | None:
        """Returns the shape that a GGUF's leading metadata gives, or None if that is not a language model's."""
        architecture = str(metadata.get("general.architecture"))
        keys = {
            key.removeprefix(f"{architecture}.").removeprefix("attention.").replace(".", "_"): value
            for key, value in metadata.items()
            if key.startswith(f"{architecture}.")
        }
        if TOKEN_COUNT in metadata:
            keys["vocab_size"] = metadata[TOKEN_COUNT]
        pooling, is_encoder = keys.get("pooling_type"), keys.get("causal") is False
        kind = "rerank" if pooling == RANK_POOLING else "embedding" if pooling or is_encoder else "chat"
        # Only the table of tensors tells this for certain, and that comes after megabytes of vocabulary.
        is_tied = architecture.startswith("gemma") or parameters < _MOST_TIED_PARAMETERS
        ours = {"architecture": architecture, "kind": kind, "is_encoder": is_encoder, "is_tied": is_tied}
        try:
            return cls.model_validate(keys | ours)
        except ValidationError:
            return None

    @classmethod
    def typical(cls, parameters: int, context: int, kind: ModelKind) -> Self:
        """Returns the shape of a Llama 3 of this size, for a model whose own can't be read.

        That family has 16 blocks at 1B parameters and 32 at 8B, and about 13 squares of its width in each.
        """
        blocks = min(max(round(16 * (parameters / 1e9) ** (1 / 3)), 1), 128)
        heads = max(round(math.sqrt(parameters / (13 * blocks)) / 128), 1)
        return cls(
            architecture="unknown",
            kind=kind,
            is_tied=parameters < _MOST_TIED_PARAMETERS,
            block_count=blocks,
            context_length=context,
            embedding_length=128 * heads,
            feed_forward_length=448 * heads,
            head_count=heads,
            head_count_kv=min(heads, 8),
        )

    @property
    def blocks(self) -> range:
        """The blocks of the model itself, without those of an MTP head."""
        return range(max(self.block_count - self.nextn_predict_layers, 1))

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.embedding_length

    @property
    def used_expert_share(self) -> float:
        return min(self.expert_used_count / self.expert_count, 1) if self.expert_count else 1

    def kv_values(self, block: int) -> int:
        """Returns how many values a token takes in this block's KV cache."""
        if self.is_encoder or self.is_recurrent(block) or block >= len(self.blocks) - self.shared_kv_layers:
            return 0
        heads = of_block(self.head_count if self.head_count_kv is None else self.head_count_kv, block)
        if self.key_length_swa and self.has_window(block):
            return heads * 2 * self.key_length_swa
        key = self.key_length or self.embedding_length // max(of_block(self.head_count, block), 1)
        return heads * (key if self.key_length_mla else key + (self.value_length or key))

    def has_window(self, block: int) -> bool:
        pattern = self.sliding_window_pattern or _WINDOW_PERIODS.get(self.architecture)
        if not self.sliding_window or not pattern:
            return False
        return pattern[block % len(pattern)] if isinstance(pattern, tuple) else (block + 1) % pattern != 0

    def is_recurrent(self, block: int) -> bool:
        if not self.ssm_state_size:
            return False
        if isinstance(self.head_count_kv, tuple) or not self.head_count:
            return not of_block(self.head_count_kv or 0, block)
        return (block + 1) % (self.full_attention_interval or _USUAL_FULL_ATTENTION_INTERVAL) != 0

    @property
    def state_values(self) -> int:
        """How many values a recurrent block keeps for each conversation: its convolution's inputs, and its state."""
        channels = self.ssm_inner_size + 2 * self.ssm_group_count * self.ssm_state_size
        return max(self.ssm_conv_kernel - 1, 0) * channels + self.ssm_state_size * self.ssm_inner_size

    def expert_parameters(self, block: int) -> int:
        if block < self.leading_dense_block_count:
            return 0
        length = of_block(self.expert_feed_forward_length or self.feed_forward_length, block)
        return self.expert_count * 3 * self.embedding_length * length


def of_block(value: int | tuple[int, ...], block: int) -> int:
    """Returns one block's value of a key that may list one for each."""
    return value[block % len(value)] if isinstance(value, tuple) else value
