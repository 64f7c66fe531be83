"""Chooses the text that goes before what is embedded."""

from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import InputType


def prefix_for(input_type: InputType | None, spec: ModelSpec, info: ModelInfo) -> str:
    """Returns the catalog's prefix, or else the prompt that sentence-transformers would take from the model's repo."""
    written = spec.prefixes.query if input_type == "query" else spec.prefixes.document
    if written is not None:
        return written
    default = info.prefixes.get("default", "")
    return info.prefixes.get(input_type, default) if input_type else default
