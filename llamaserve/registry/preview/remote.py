"""What is known of a model that is not on disk. The shipped models' figures are in a file, so they need no network."""

import functools
from dataclasses import dataclass
from pathlib import Path

import yaml

from llamaserve.registry.preview.shape import Shape


@dataclass(frozen=True, kw_only=True)
class RemoteModel:
    hf: str
    quant: str
    parameters: int
    shape: Shape
    weights: int  # the bytes of its GGUF. These three are estimates for a repo that must be converted.
    projector: int = 0
    head: int = 0  # an MTP head in a file of its own
    safetensors: int = 0  # the bytes to download, for a repo that must be converted
    is_rough: bool = False  # its shape is only a typical one
    gate: str = ""  # how to be let in, if its repo is gated and the user has no access


@dataclass(frozen=True)
class FoundRepo:
    quants: list[RemoteModel]  # the first is the one that a pull of the bare repo would take
    downloads: int  # in the last 30 days


@dataclass(frozen=True)
class Hits:
    """What a search of the Hub gave."""

    repos: list[FoundRepo]
    has_more: bool = False
    problem: str | None = None  # why some or all are missing


@functools.cache
def shipped_figures() -> dict[str, RemoteModel]:
    """Returns the models of this and earlier shipped catalogs, by their `hf` in lower case."""
    listed = yaml.safe_load(Path(__file__).with_name("shipped.yaml").read_bytes())
    return {hf.lower(): RemoteModel(hf=hf, **own | {"shape": Shape(**own["shape"])}) for hf, own in listed.items()}
