"""The models of the shipped catalog, whose names and settings also apply beside a user's own catalog."""

import functools

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.file import read_catalog
from llamaserve.registry.catalog.places import shipped_catalog
from llamaserve.registry.repo import RepoRef

_THINKING_VARIABLES = {"enable_thinking", "thinking", "reasoning_effort"}


@functools.cache
def shipped_models() -> dict[str, ModelSpec]:
    """Returns the shipped catalog's entries that name a repo."""
    try:
        models = read_catalog(shipped_catalog()).models
    except CatalogError:  # it was edited, and is not the one in use
        return {}
    return {name: spec for name, spec in models.items() if spec.hf}


def find_shipped(name: str) -> ModelSpec | None:
    return shipped_models().get(name.casefold().removesuffix(":latest"))


def apply_shipped_settings(spec: ModelSpec) -> ModelSpec:
    """Gives an entry for a shipped repo the shipped `sampling` and `thinking`, for the keys that it leaves unset.

    They belong to the model, whatever its name or quant, and a user's catalog may be a copy from before we listed them.
    """
    shipped = _shipped_by_repo().get(_folded_repo(spec)) if spec.hf else None
    if not shipped:
        return spec
    origins = {key: origin for key, origin in shipped.origins.items() if key.startswith("sampling.")}
    update: dict[str, object] = {"sampling": spec.sampling.over(shipped.sampling)}
    if shipped.thinking and spec.thinking is None and _THINKING_VARIABLES.isdisjoint(spec.template_vars):
        update["thinking"] = shipped.thinking
        origins["thinking"] = shipped.origins["thinking"]
    return spec.model_copy(update=update | {"origins": origins | spec.origins})


@functools.cache
def _shipped_by_repo() -> dict[str, ModelSpec]:
    return {_folded_repo(spec): spec for spec in reversed(shipped_models().values())}


def _folded_repo(spec: ModelSpec) -> str:
    return RepoRef.parse(spec.hf or "").repo.casefold()
