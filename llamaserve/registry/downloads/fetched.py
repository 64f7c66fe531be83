"""What the child that asks the Hub answers. The front imports this without the Hub's client."""

from pathlib import Path
from typing import NamedTuple

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.downloads.companions import Role


class HubUnavailable(ModelUnavailable):
    """The Hub did not list the repo's files, and its cache does not settle the question."""


class Weights(NamedTuple):
    path: Path  # a GGUF, or a folder of safetensors
    quant: str | None  # what to convert that folder to
    files: list[Path]
    is_checked: bool  # whether they were chosen from the list of all the repo's files


class Companions(NamedTuple):
    found: dict[Role, Path | None]  # None where the repo has none. A role that is left out is unknown.
    failure: HubUnavailable | None  # why one is unknown
