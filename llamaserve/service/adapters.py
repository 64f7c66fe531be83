"""The LoRA adapters that one request runs with."""

from collections.abc import Mapping

from llamaserve.core.events import Notice
from llamaserve.core.jobs import ScaledAdapter
from llamaserve.registry.pool.loadable import Loadable


def scaled_adapters(loadable: Loadable, scales: Mapping[int, float] | None = None) -> tuple[ScaledAdapter, ...]:
    """A request's `scales` replace all of the catalog's, as in llama-server."""
    if scales is None:
        scales = {index: adapter.scale for index, adapter in enumerate(loadable.spec.adapters)}
    listed = enumerate(zip(loadable.files.adapters, loadable.adapter_digests, strict=True))
    return tuple(ScaledAdapter(files.path, digest, scales[id]) for id, (files, digest) in listed if scales.get(id))


def unknown_adapters(loadable: Loadable, scales: Mapping[int, float] | None) -> tuple[Notice, ...]:
    count, name = len(loadable.spec.adapters), loadable.spec.name
    if not (unknown := [index for index in scales or () if index >= count]):
        return ()
    has = f"the ids of its adapters are 0 to {count - 1}" if count else "its catalog entry has no `adapters`"
    return (Notice("ignored_field", f"`lora` was not applied for the id {unknown[0]} of '{name}': {has}."),)
