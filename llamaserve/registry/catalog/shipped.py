"""The shipped catalog, whose names and settings also apply beside a user's own."""

import functools
from collections.abc import Collection
from operator import attrgetter
from pathlib import Path

from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.entry import Setting, with_settings
from llamaserve.registry.catalog.file import CatalogFile, read_catalog
from llamaserve.registry.repo import RepoRef

SHIPPED_PATH = Path(__file__).resolve().parents[2] / "models.yaml"
_THINKING_VARIABLES = {"enable_thinking", "thinking", "reasoning_effort"}
# What an earlier release shipped under the same name. This Qwen repo has the same model without its MTP head.
_FORMER_REPOS = {"qwen3.5-4b": "unsloth/Qwen3.5-4B-GGUF:Q4_K_M"}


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


def shipped_name(hf: str) -> str | None:
    """Returns the name under which this release or an earlier one ships exactly this repo and quant."""
    return next(
        (name for name, spec in shipped_catalog().models.items() if hf in (spec.hf, _FORMER_REPOS.get(name))), None
    )


def shipped_model_of(hf: str) -> ModelSpec | None:
    """Returns the shipped entry for the model in this repo, whatever the quant."""
    for name, spec in shipped_catalog().models.items():
        if any(each and _repo(each) == _repo(hf) for each in (spec.hf, _FORMER_REPOS.get(name))):
            return spec
    return None


def keep_former_download(spec: ModelSpec, pulled: Collection[str]) -> ModelSpec:
    """Points a shipped entry at its former repo if only that is on disk, so that an upgrade costs no download."""
    former = _FORMER_REPOS.get(spec.name)
    if former not in pulled or spec.hf in pulled:
        return spec
    is_ours = spec.origins.get("hf") == shipped_catalog().models[spec.name].origins["hf"]
    return spec.model_copy(update={"hf": former}) if is_ours else spec


def apply_shipped_settings(spec: ModelSpec) -> ModelSpec:
    """Gives an entry for a shipped repo the shipped description, sampling, prefixes and thinking that it leaves unset.

    They belong to the model, whatever its name or quant, and a user's catalog may be a copy from before we listed them.
    """
    shipped = shipped_model_of(spec.hf) if spec.hf else None
    if not shipped:
        return spec
    own = "description", "sampling.", "prefixes."
    keys = [key for key in shipped.origins if key.startswith(own) and key not in spec.origins]
    if shipped.thinking and spec.thinking is None and _THINKING_VARIABLES.isdisjoint(spec.template_vars):
        keys.append("thinking")
    return with_settings(spec, {key: Setting(attrgetter(key)(shipped), shipped.origins[key]) for key in keys})


@functools.lru_cache(4096)
def _repo(hf: str) -> str:
    return RepoRef.parse(hf).repo.casefold()
