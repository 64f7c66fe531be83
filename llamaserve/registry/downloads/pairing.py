"""Decides which model a companion (a projector or an MTP head) belongs to, by the files' names and metadata.

The engine would load any projector of the right width, and the model would then describe pictures wrongly.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llamaserve.registry.downloads.quants import without_quant
from llamaserve.registry.gguf_file import leading_metadata, model_stem

# Words for a file's role or format, and the names of the folders that models are converted from.
_FILLERS = frozenset(
    {"MMPROJ", "PROJECTOR", "VISION", "ENCODER", "MTP", "HEAD", "DRAFT", "ASSISTANT", "GGML", "GGUF", "I1", "IMAT"}
    | {"IMATRIX", "MODEL", "MODELS", "HF", "MERGED", "CHECKPOINT", "OUTPUT", "FINAL", "TMP", "UNNAMED"}
)
# Words that many families share.
_VARIANTS = frozenset({"IT", "INSTRUCT", "CHAT", "BASE", "THINKING", "QAT", "VL", "V", "FIXED", "NEW", "COPY"})
_COMMIT = re.compile(r"[0-9A-F]{32,}")
_SIZE = re.compile(r"(?<![A-Z0-9])(?:[AE]|\d+X)?\d+(?:\.\d+)?[BM](?![A-Z0-9])")
_WORD_AND_VERSION = re.compile(r"([^\W\d_]+)([\W\d_]*)")
_NAME_KEY = re.compile(r"general\.(name|basename|base_model\.\d+\.name)")
_VISION_ENCODER = re.compile(r"(?<![a-z])(clip|siglip|vit)(?![a-z])", re.IGNORECASE)  # LLaVA's projectors name theirs
_NO_WIDTH = "mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter"  # their `projection_dim` means something else
# The architectures that a type of projector is made for. Other types, such as "mlp", serve many.
_ARCHITECTURES_BY_PROJECTOR = {
    "gemma3": "gemma3",
    "gemma3nv": "gemma3n",
    "gemma4v": "gemma4",
    "qwen2vl_merger": "qwen(.vl|35).*",
    "qwen2.5vl_merger": "qwen2vl",
    "qwen3vl_merger": "qwen3(vl|5).*",
    "pixtral": "mistral.*",
}
# Only these are ruled out by that table: many families are stored as "llama", and a new one may reuse a type.
_DISTINCT_ARCHITECTURE = re.compile(r"(gemma[234]?|gemma3n|qwen[23](moe|next|vl|vlmoe)?|qwen35(moe)?|phi3|mistral3)")


class Word(NamedTuple):
    text: str
    version: str  # the digits that follow it: "35" in Qwen3.5

    def matches(self, other: "Word") -> bool:
        return self.text == other.text and (self.version == other.version or not self.version or not other.version)


@dataclass(frozen=True)
class ModelName:
    """A model's name, parsed so that names of one model or one family can be recognised."""

    key: str  # the same for all the files of one model: the name without its quant, its role and its punctuation
    words: tuple[Word, ...]  # those that may name a family. Empty for a name such as "mmproj-model-f16".
    sizes: frozenset[str]  # such as "4B"

    def is_related(self, other: "ModelName") -> bool:
        """Returns whether either name's first word is in the other, since a publisher may put its own in front."""
        return self._starts_with_word_of(other) or other._starts_with_word_of(self)

    def _starts_with_word_of(self, other: "ModelName") -> bool:
        return bool(self.words) and any(self.words[0].matches(word) for word in other.words)


@functools.lru_cache(4096)
def parse_name(text: str) -> ModelName:
    name = _COMMIT.sub(" ", without_quant(text))
    name = re.sub(r"[^\W_]+", lambda word: "" if word[0] in _FILLERS else word[0], name)
    found = _WORD_AND_VERSION.findall(_SIZE.sub(" ", name))
    words = tuple(Word(word, re.sub(r"\D", "", rest)) for word, rest in found if word not in _VARIANTS)
    return ModelName(re.sub(r"[\W_]", "", name), words, frozenset(_SIZE.findall(name)))


def name_of_file(file: str) -> ModelName:
    return parse_name(model_stem(file))


@dataclass(frozen=True)
class Identity:
    """What a GGUF's file name and metadata say that it is."""

    path: Path
    file_name: ModelName
    names: tuple[ModelName, ...]  # from its metadata: its own, and those of the models that it was made from
    architecture: str
    projector_type: str
    width: int | None  # of the text model's embeddings


class Evidence(NamedTuple):
    """The signs that a companion belongs to a model. The strongest comes first, so tuples compare by strength."""

    same_file_name: bool
    same_metadata_name: bool
    same_family: bool
    shared_words: int
    same_size: bool


def identify(path: Path) -> Identity:
    metadata = leading_metadata(path)
    architecture = str(metadata.get("general.architecture", ""))
    projector_type = str(metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type", ""))
    texts = [str(value) for key, value in metadata.items() if _NAME_KEY.fullmatch(key)]
    if architecture == "clip":
        width = None if projector_type in _NO_WIDTH else metadata.get("clip.vision.projection_dim")
        texts = [text for text in texts if not _VISION_ENCODER.search(text)]
    else:
        width = metadata.get(f"{architecture}.embedding_length")
        if architecture.endswith("assistant"):
            width = metadata.get(f"{architecture}.embedding_length_out")
    names = tuple(name for name in map(parse_name, texts) if name.words)
    known_width = width if isinstance(width, int) else None
    return Identity(path, name_of_file(path.name), names, architecture, projector_type, known_width)


def is_compatible(companion: Identity, model: Identity) -> bool:
    """Returns whether the widths and the architectures allow the pair. Missing metadata rules nothing out."""
    if companion.width and model.width and companion.width != model.width:
        return False
    if companion.architecture != "clip":
        return not companion.architecture or companion.architecture.startswith(model.architecture)
    made_for = _ARCHITECTURES_BY_PROJECTOR.get(companion.projector_type)
    if made_for and _DISTINCT_ARCHITECTURE.fullmatch(model.architecture):
        return bool(re.fullmatch(made_for, model.architecture))
    return True


def best_matching_models(companion: Identity, models: Sequence[Identity]) -> dict[Path, Evidence]:
    """Returns the models with the strongest evidence. If different models tie outside its family, none wins."""
    matches = [(model, _match_evidence(companion, model)) for model in models]
    candidates = {model: evidence for model, evidence in matches if evidence}
    if not candidates:
        return {}
    best = max(candidates.values())
    # Winners go by file name, since another quant of a winner may have other metadata.
    winners = {model.file_name.key for model, evidence in candidates.items() if evidence == best}
    if not best.same_family and len(winners) > 1:
        return {}
    return {model.path: best for model in candidates if model.file_name.key in winners}


def _match_evidence(companion: Identity, model: Identity) -> Evidence | None:
    """Returns the evidence that the companion is this model's, or None if the files rule the pair out."""
    if not is_compatible(companion, model):
        return None
    # A file is easily renamed, so its metadata comes first.
    its_names = companion.names or (companion.file_name,)
    model_names = _all_names(model)
    same_family = any(name.is_related(other) for name in its_names for other in model_names)
    if not same_family and _words(its_names) and _words(model_names):
        return None
    if _differ_in_version(its_names, model_names):
        return None
    its_sizes, model_sizes = _sizes((companion.file_name, *companion.names)), _sizes(model_names)
    if its_sizes and model_sizes and not its_sizes & model_sizes:
        return None
    return Evidence(
        same_file_name=bool(model.file_name.key) and companion.file_name.key == model.file_name.key,
        same_metadata_name=any(name.key == other.key for name in companion.names[:1] for other in model.names[:1]),
        same_family=same_family,
        shared_words=len(_words((companion.file_name, *companion.names)) & _words(model_names)),
        same_size=bool(its_sizes & model_sizes),
    )


def _all_names(model: Identity) -> tuple[ModelName, ...]:
    """Returns the model's names, and its architecture too where only that shows a fine-tune's family."""
    names = model.file_name, *model.names
    architecture = parse_name(model.architecture)
    if model.architecture == "llama" or any(word.text in _words(names) for word in architecture.words[:1]):
        return names
    return *names, architecture


def _differ_in_version(names: Sequence[ModelName], others: Sequence[ModelName]) -> bool:
    """Returns whether both sides give the family a version and share none, as Qwen2 and Qwen3 do."""
    family = {name.words[0].text for name in names if name.words}
    ours = {word for name in names for word in name.words if word.text in family and word.version}
    theirs = {word for name in others for word in name.words if word.text in family and word.version}
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def _words(names: Iterable[ModelName]) -> set[str]:
    return {word.text for name in names for word in name.words}


def _sizes(names: Iterable[ModelName]) -> set[str]:
    return {size for name in names for size in name.sizes}
