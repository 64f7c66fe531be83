"""Decides which model a projector or an MTP head belongs to, by what the files say of themselves.

The engine would take any projector of the right width, and see nonsense.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llamaserve.registry.downloads.model_names import ModelName, name_of_file, parse_name
from llamaserve.registry.gguf_file import leading_metadata

_NAME_KEY = re.compile(r"general\.(name|basename|base_model\.\d+\.name)")
_VISION_ENCODER = re.compile(r"(?<![a-z])(clip|siglip|vit)(?![a-z])", re.IGNORECASE)  # LLaVA's projectors name theirs
_NO_WIDTH = "mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter"  # their `projection_dim` means something else
# The architectures that a type of projector is made for. Other types, such as "mlp", serve many.
_MADE_FOR = {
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


@dataclass(frozen=True)
class Identity:
    """What a GGUF's file name and metadata say that it is."""

    path: Path
    file_name: ModelName
    names: tuple[ModelName, ...]  # from its metadata: its own, and those of the models that it was made from
    architecture: str
    projector_type: str
    width: int | None  # of the text model's embeddings


class Claim(NamedTuple):
    """The evidence that a companion is one model's, strongest first."""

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


def fits(companion: Identity, model: Identity) -> bool:
    """Whether the widths and the architectures allow the pair. What a file does not say rules nothing out."""
    if companion.width and model.width and companion.width != model.width:
        return False
    if companion.architecture != "clip":
        return not companion.architecture or companion.architecture.startswith(model.architecture)
    made_for = _MADE_FOR.get(companion.projector_type)
    if made_for and _DISTINCT_ARCHITECTURE.fullmatch(model.architecture):
        return bool(re.fullmatch(made_for, model.architecture))
    return True


def owners(companion: Identity, models: Sequence[Identity]) -> dict[Path, Claim]:
    """Returns the models with the best claim. A tie counts only among models of the companion's own family."""
    claims = [(model, claim) for model in models if (claim := _claim(companion, model))]
    if not claims:
        return {}
    best = max(claim for _, claim in claims)
    winners = [model for model, claim in claims if claim == best]
    if not best.same_family and len({model.file_name.key for model in winners}) > 1:
        return {}
    keys = {model.file_name.key for model in winners}  # another quant of a winner may have other metadata
    return {model.path: best for model, _ in claims if model.file_name.key in keys}


def _claim(companion: Identity, model: Identity) -> Claim | None:
    """Returns None if the files rule the pair out."""
    if not fits(companion, model):
        return None
    # A file is easily renamed, so its metadata comes first.
    its_names = companion.names or (companion.file_name,)
    model_names = _names_of_model(model)
    same_family = any(name.is_related(other) for name in its_names for other in model_names)
    if not same_family and _words(its_names) and _words(model_names):
        return None
    if _differ_in_version(its_names, model_names):
        return None
    its_sizes, model_sizes = _sizes((companion.file_name, *companion.names)), _sizes(model_names)
    if its_sizes and model_sizes and not its_sizes & model_sizes:
        return None
    return Claim(
        same_file_name=bool(model.file_name.key) and companion.file_name.key == model.file_name.key,
        same_metadata_name=any(name.key == other.key for name in companion.names[:1] for other in model.names[:1]),
        same_family=same_family,
        shared_words=len(_words((companion.file_name, *companion.names)) & _words(model_names)),
        same_size=bool(its_sizes & model_sizes),
    )


def _names_of_model(model: Identity) -> tuple[ModelName, ...]:
    """Returns its names. A fine-tune that has a name of its own shows its family only by its architecture."""
    names = model.file_name, *model.names
    architecture = parse_name(model.architecture)
    if model.architecture == "llama" or any(word.text in _words(names) for word in architecture.words[:1]):
        return names
    return *names, architecture


def _differ_in_version(names: Sequence[ModelName], others: Sequence[ModelName]) -> bool:
    """Whether both give the family a version, and share none. A bare "Qwen" in one name then proves nothing."""
    family = {name.words[0].text for name in names if name.words}
    ours, theirs = (
        {word for name in each for word in name.words if word.text in family and word.version}
        for each in (names, others)
    )
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def _words(names: Iterable[ModelName]) -> set[str]:
    return {word.text for name in names for word in name.words}


def _sizes(names: Iterable[ModelName]) -> set[str]:
    return {size for name in names for size in name.sizes}
