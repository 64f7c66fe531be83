"""Whether a model can see, and what to tell a user whose model can't."""

import asyncio

from cachetools import TTLCache

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.companions import projectors_near
from llamaserve.registry.downloads.downloads import Downloads
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.pool.loadable import Loadable

_RETRY_SECONDS = 60  # an agent's every request has its screenshots, and must not wait for the network each time
_MOST_NAMED = 10


class Sight:
    def __init__(self, store: ModelStore, source: CatalogSource, downloads: Downloads) -> None:
        self._downloads = downloads
        self._store = store
        self._source = source
        self._failures: TTLCache[str, str] = TTLCache(1024, _RETRY_SECONDS)

    async def with_projector(self, loadable: Loadable) -> Loadable:
        """A model that was downloaded without its projector gets it now."""
        spec = loadable.spec
        if not loadable.files.projector and spec.hf and spec.name not in self._failures:
            try:
                return await asyncio.to_thread(Loadable, spec, await self._downloads.fetch(spec, for_pictures=True))
            except ModelUnavailable as error:
                self._failures[spec.name] = error.message
        return loadable

    async def why_not(self, spec: ModelSpec) -> str:
        if spec.projector == "none":
            cause = "its catalog entry says `projector: none`."
        elif failure := self._failures.get(spec.name):
            cause = f"it has no projector on disk, and its repo could not be asked for one. {failure}"
        elif spec.path and (near := await asyncio.to_thread(projectors_near, spec.path)):
            cause = (
                f"{near[0].name} lies beside it, but the files' names and metadata don't show that it is this model's "
                "projector. If it is, name it with `projector:` in the catalog."
            )
        else:
            cause = "it has no projector. If it is a vision model, name its own with `projector:` in the catalog."
        names = await asyncio.to_thread(self._names_that_see)
        others = (
            f"These models can see: {', '.join(names[:_MOST_NAMED])}."
            if names
            else "No model on this server's disk can. Of the shipped ones, qwen3.5-4b, gemma-4-e2b and smolvlm-256m do."
        )
        return f"'{spec.name}' can't see pictures, and reads text only: {cause} {others}"

    def _names_that_see(self) -> list[str]:
        models = self._source.current().models
        return [name for name, spec in models.items() if (files := self._store.local_files(spec)) and files.projector]
