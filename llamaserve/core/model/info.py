"""What a GGUF says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from llamaserve.core.model.spec import Pooling, Rope
from llamaserve.core.sampling import Sampling

ModelKind = Literal["chat", "embedding", "rerank"]
# How a model tells positions apart. Llama 3 has a tensor of "rope_factors"; Phi-3 has two, for "long_rope".
Positions = Literal["rope", "rope_factors", "long_rope", "learned", "other"]
# Our converter keeps a repo's prompts under this key and an input type, or "default" for a request that has none.
PREFIX_KEY = "llamaserve.prefix."


@dataclass(frozen=True, slots=True)
class SpecialToken:
    id: int
    text: str
    # The engine finds a "control" token in text only when asked to, and a "user_defined" one always.
    # A "normal" token is listed when it is shaped like a marker, since vocabularies mistype them.
    type: Literal["control", "user_defined", "normal"]


@dataclass(frozen=True)
class VocabularyInfo:
    size: int
    special: Mapping[str, SpecialToken]  # by text; includes every token named below
    bos: SpecialToken | None = None
    eos: SpecialToken | None = None
    adds_bos: bool = False
    end_of_generation: tuple[SpecialToken, ...] = ()  # the engine's own set
    listed_eos: tuple[SpecialToken, ...] = ()  # tokenizer.ggml.eos_token_ids
    infill: Mapping[str, SpecialToken] = field(default_factory=dict)  # prefix, suffix, middle, repo, separator
    longest_token: int = 256  # bytes


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    kind: ModelKind
    trained_context: int
    vocabulary: VocabularyInfo
    template: str | None = None
    tool_template: str | None = None  # some files carry a second template for requests with tools
    sampling: Sampling = field(default_factory=Sampling)
    rope: Rope = field(default_factory=Rope)  # the keys that the file has
    positions: Positions = "rope"
    embedding_width: int = 0
    parameters: int = 0
    quantization: str = ""
    file_bytes: int = 0
    name: str = ""
    pooling: Pooling | None = None  # of an embedding model
    prefixes: Mapping[str, str] = field(default_factory=dict)  # by input type, or "default"
