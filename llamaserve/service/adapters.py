"""The LoRA adapters that one request runs with."""

from collections.abc import Mapping

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import ScaledAdapter
from llamaserve.registry.pool.loadable import Loadable


def scaled_adapters(loadable: Loadable, scales: Mapping[int, float] | None = None) -> tuple[ScaledAdapter, ...]:
    """A request's `scales` replace all of the catalog's, as in llama-server."""
    if scales is None:
        scales = {index: adapter.scale for index, adapter in enumerate(loadable.spec.adapters)}
    count = len(loadable.spec.adapters)
    if count and any(scale and id >= count for id, scale in scales.items()):
        raise InvalidRequest(f"`lora` names an adapter that the entry lacks. Its ids are 0 to {count - 1}.", "lora")
    listed = enumerate(zip(loadable.files.adapters, loadable.adapter_digests, strict=True))
    return tuple(ScaledAdapter(files.path, digest, scales[id]) for id, (files, digest) in listed if scales.get(id))


def unknown_adapters(loadable: Loadable, scales: Mapping[int, float] | None) -> tuple[Notice, ...]:
    """Returns the warning for a request that scales adapters of an entry that has none."""
    if loadable.spec.adapters or not scales:
        return ()
    why = f"the catalog entry of '{loadable.spec.name}' has no `adapters`"
    return (Notice("ignored_field", f"`lora` was not applied: {why}."),)
