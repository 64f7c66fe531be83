"""What the functions of `hub.py` return or raise. They lie apart, so that the front needs no huggingface_hub."""

from pathlib import Path
from typing import NamedTuple

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.downloads.companions import Role


class HubUnavailable(ModelUnavailable):
    """The Hub did not list the repo's files, and its cache does not settle the question."""


class Weights(NamedTuple):
    path: Path  # a GGUF, or a folder of safetensors
    is_checked: bool  # whether the files were chosen from the list of all the repo's, and not from a cache
    files: list[Path]
    convert_to: str | None = None  # the quant to make of the safetensors
    has_vision: bool = False  # whether the safetensors hold a vision encoder, to make a projector of


class Companions(NamedTuple):
    found: dict[Role, Path | None]  # None where the repo has none. A role that is left out is unknown.
    failure: HubUnavailable | None  # why one is unknown
