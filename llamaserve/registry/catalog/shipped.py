"""The shipped catalog, whose names and settings also apply beside a user's own."""

import functools
from operator import attrgetter
from pathlib import Path

from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.entry import Setting, with_settings
from llamaserve.registry.catalog.file import CatalogFile, read_catalog
from llamaserve.registry.repo import RepoRef

SHIPPED_PATH = Path(__file__).resolve().parents[2] / "models.yaml"
_THINKING_VARIABLES = {"enable_thinking", "thinking", "reasoning_effort"}


@functools.cache
def shipped_catalog() -> CatalogFile:
    return read_catalog(SHIPPED_PATH)


def find_shipped(name: str) -> ModelSpec | None:
    spec = shipped_catalog().models.get(name.casefold().removesuffix(":latest"))
    return spec if spec and spec.hf else None


def is_copy_of_shipped(file: CatalogFile) -> bool:
    """Returns whether the file has the shipped `default` and only shipped models, as a copy from any version has."""
    shipped = shipped_catalog()
    return file.default.value == shipped.default.value and file.models.keys() <= shipped.models.keys()


def apply_shipped_settings(spec: ModelSpec) -> ModelSpec:
    """Gives an entry for a shipped repo the shipped `sampling` and `thinking`, for the keys that it leaves unset.

    They belong to the model, whatever its name or quant, and a user's catalog may be a copy from before we listed them.
    """
    listed = shipped_catalog().models.values()
    shipped = next((each for each in listed if spec.hf and each.hf and _repo(each.hf) == _repo(spec.hf)), None)
    if not shipped:
        return spec
    keys = [key for key in shipped.origins if key.startswith("sampling.") and key not in spec.origins]
    if shipped.thinking and spec.thinking is None and _THINKING_VARIABLES.isdisjoint(spec.template_vars):
        keys.append("thinking")
    return with_settings(spec, {key: Setting(attrgetter(key)(shipped), shipped.origins[key]) for key in keys})


@functools.lru_cache(4096)
def _repo(hf: str) -> str:
    return RepoRef.parse(hf).repo.casefold()
