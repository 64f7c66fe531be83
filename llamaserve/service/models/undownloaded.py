"""Answers a running server's questions about models that are not on disk."""

import asyncio
from functools import partial
from typing import Any

from cachetools import TTLCache

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.child import ChildLimiter
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.remote import RemoteModel
from llamaserve.registry.preview.search import look_up, search
from llamaserve.service.previews import search_as_data

_KEPT_SECONDS = 120  # also when the Hub gave no answer, so that a machine without a network is not slow each time


class Undownloaded:
    def __init__(self, catalog: CatalogSource, store: ModelStore, children: ChildLimiter, pool: Pool) -> None:
        self._catalog = catalog
        self._store = store
        self._children = children
        self._pool = pool
        self._remote: TTLCache[str, RemoteModel | ModelUnavailable] = TTLCache(1024, _KEPT_SECONDS)

    async def preview(self, spec: ModelSpec) -> Preview | ModelUnavailable:
        """Returns what an entry with a repo would be like here, or the error that says why that is not known."""
        assert spec.hf
        model = self._remote.get(spec.hf)
        if not model:
            model = (await self._children.run("hub_query", partial(look_up, [spec.hf])))[spec.hf]
            self._remote[spec.hf] = model
        if isinstance(model, ModelUnavailable):
            return model
        return await asyncio.to_thread((await self._machine()).preview, spec, model)

    async def search(self, words: str) -> dict[str, Any]:
        machine = await self._machine()
        result = await self._children.run("hub_query", partial(search, words, self._catalog, machine))
        return search_as_data(result, machine, await asyncio.to_thread(self._store.pulled))

    async def unfinished(self) -> list[tuple[ModelSpec, int]]:
        """Returns an entry for each download that has begun and not ended, with the bytes that it has left on disk."""

        def look() -> list[tuple[ModelSpec, int]]:
            return [(self._catalog.for_repo(hf), size) for hf, size in self._store.unfinished().items()]

        return await asyncio.to_thread(look)

    async def _machine(self) -> Machine:
        """Measures the machine. The memory of the loaded models counts as free, since they would be unloaded."""
        return await self._children.run("describe", partial(Machine.measure, unloading=self._pool.plans))
