"""Gets each entry's files, from the disk or by download, and deletes them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from llamaserve.core.errors import FileChanging, InvalidRequest, UnknownModel
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.downloads import Download, Downloads
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.downloads.users import ModelInUse
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pool import Pool

_QUIET_SECONDS = 0.75  # without a write, after which a file counts as whole
_MOST_WAITS = 8


class Library:
    def __init__(self, source: CatalogSource, store: ModelStore, downloads: Downloads, pool: Pool) -> None:
        self._source, self._store, self._downloads, self._pool = source, store, downloads, pool

    def on_disk(self, spec: ModelSpec) -> Loadable | None:
        """Blocks."""
        return Loadable(spec, files) if (files := self._store.whole_files(spec)) else None

    async def ready(self, spec: ModelSpec, found: Loadable | None) -> Loadable:
        """From what `on_disk` gave: downloads what is missing, and waits for a file that is being written."""
        for _ in range(_MOST_WAITS):
            if not found:
                found = await asyncio.to_thread(Loadable, spec, await self._downloads.fetch(spec))
            newest = max((found.files, *found.files.companions), key=lambda files: files.modified)
            if abs(age := time.time() - newest.modified) >= _QUIET_SECONDS:
                return found
            await asyncio.sleep(_QUIET_SECONDS - age)
            before, found = found, await asyncio.to_thread(self.on_disk, spec)
            if found == before:
                return before
        raise FileChanging(f"{newest.path} is still being written. Send the request again when that has finished.")

    async def look_up(self, names: Collection[str]) -> dict[str, Loadable]:
        """Those of these entries that are still listed and still have their weights."""

        def look() -> dict[str, Loadable]:
            specs = filter(None, map(self._source.current().models.get, names))
            return {spec.name: Loadable(spec, files) for spec in specs if (files := self._store.local_files(spec))}

        return await asyncio.to_thread(look)

    async def to_pull(self, name: str) -> ModelSpec:
        if not (spec := await asyncio.to_thread(self._source.to_pull, name)):
            example = f"hf.co/{name if '/' in name else 'owner/repo:Q4_K_M'}"
            raise UnknownModel(
                f"{name[:200]!r} is not in the catalog, and this server does not pull from Ollama's registry. Pull a "
                f"GGUF repo from Hugging Face, named as {example[:200]}, or a name from `llamaserve list`. To serve "
                f"what Ollama has pulled, add its store to `folders` in {self._source.path}.",
                "model",
            )
        return spec

    async def pull(self, name: str) -> AsyncGenerator[Download, None]:
        async with aclosing(self._downloads.pull(await self.to_pull(name))) as news:
            async for download in news:
                yield download

    async def unload(self, spec: ModelSpec, reason: str = "on request") -> None:
        await self._downloads.stop(spec)
        await self._pool.unload(spec.name, reason)

    async def delete(self, name: str, *, force: bool = False) -> None:
        """Deletes a download. Files that other entries use stay, unless it is forced."""
        catalog = await asyncio.to_thread(self._source.current)
        spec = catalog.find(name)
        if spec.path:
            raise InvalidRequest(
                f"'{spec.name}' is a file of your own, or of another program, and only what llamaserve downloaded can "
                f"be deleted here. To stop serving it, edit {catalog.path}.",
                "model",
            )
        entries = catalog.models.values()
        users = await asyncio.to_thread(self._store.users, spec, entries)
        if users and not force:
            raise ModelInUse(spec.name, users)
        for each in (spec, *(catalog.models[user] for user in users)):
            await self.unload(each, "to delete it")
        if spec.hf not in self._store.pulled_list.read().models:
            raise UnknownModel(f"'{spec.name}' is not downloaded, so there is nothing to delete.", "model")
        await asyncio.to_thread(self._store.remove, spec, entries, force=force)
