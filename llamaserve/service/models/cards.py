"""Describes models without loading them. Apps give a model list only a few seconds."""

import asyncio
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from llamaserve.core.errors import BadModelFile, LlamaserveError, WorkerDied
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.info import ModelInfo, ModelKind
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.downloads import Download, Downloads
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import PooledModel
from llamaserve.service.models.card import ModelCard
from llamaserve.service.models.kinds import expected_kind
from llamaserve.service.models.task_cache import TaskCache, has_failed


@dataclass
class _Facts:
    info: ModelInfo | None = None
    context: int | None = None
    is_final: bool = True  # or else the next request tries again


class Cards:
    """`patience` is in seconds. A file that takes longer to read is described in a later answer."""

    def __init__(self, store: ModelStore, planner: Planner, pool: Pool, downloads: Downloads, patience: float) -> None:
        self._store, self._planner, self._pool, self._downloads = store, planner, pool, downloads
        self._patience = patience
        self._facts: TaskCache[_Facts] = TaskCache(is_final=lambda facts: facts.is_final)
        self._reading = ThreadPoolExecutor(2)  # each may run a child process

    async def of(self, specs: Sequence[ModelSpec], default: str | None) -> list[ModelCard]:
        def look() -> dict[str, Loadable]:
            return {spec.name: Loadable(spec, files) for spec in specs if (files := self._store.local_files(spec))}

        found = await asyncio.to_thread(look)
        active = {name for pooled in self._pool.models for name in pooled.entries}
        reads = {name: self._read(loadable) for name, loadable in found.items()}
        if awaited := [read for name, read in reads.items() if name not in active and not read.done()]:
            await asyncio.wait(awaited, timeout=self._patience)
        facts = {name: read.result() for name, read in reads.items() if read.done() and not has_failed(read)}
        unread = [spec for spec in specs if not facts.get(spec.name, _Facts()).info]
        kinds = await asyncio.to_thread(_expected_kinds, unread, found) if unread else {}
        cards = []
        for spec in specs:
            loadable = found.get(spec.name)
            card = _card_at_rest(
                spec, loadable.files if loadable else None, facts.get(spec.name, _Facts()), spec.name == default
            )
            card = replace(card, expected_kind=kinds.get(spec.name))
            card = _with_download(card, self._downloads.of(spec))
            cards.append(_with_pool(card, loadable, [each for each in self._pool.models if spec.name in each.entries]))
        return cards

    def keep(self, names: Container[str]) -> None:
        self._facts.keep(names)

    def close(self) -> None:
        self._reading.shutdown(wait=False, cancel_futures=True)

    def _read(self, loadable: Loadable) -> asyncio.Future[_Facts]:
        def read(others: Sequence[Plan]) -> _Facts:
            facts, spec, files = _Facts(), loadable.spec, loadable.files
            try:
                facts.info = self._planner.describe(files, spec)
                if spec.context == "auto":
                    facts.context = self._planner.plan(spec, files, unloading=others).options.context
            except LlamaserveError as error:  # one bad file must not fail the list. A request for it gets the error.
                facts.is_final = isinstance(error, BadModelFile) and not isinstance(error.__cause__, WorkerDied)
            return facts

        async def start() -> _Facts:
            return await asyncio.wrap_future(self._reading.submit(read, self._pool.plans))

        return self._facts.get(loadable.spec.name, (loadable.settings, loadable.identity), start)


def _expected_kinds(specs: Sequence[ModelSpec], found: Mapping[str, Loadable]) -> dict[str, ModelKind | None]:
    return {spec.name: expected_kind(spec, found[spec.name].files if spec.name in found else None) for spec in specs}


def _card_at_rest(spec: ModelSpec, files: ModelFiles | None, facts: _Facts, is_default: bool) -> ModelCard:
    return ModelCard(
        spec=spec,
        state="on_disk" if files else "not_downloaded",
        context=facts.context if spec.context == "auto" else spec.context,
        info=facts.info,
        has_vision=bool(files and files.projector),
        is_default=is_default,
        modified=files.modified if files else 0,
    )


def _with_download(card: ModelCard, download: Download | None) -> ModelCard:
    if not download or (card.state == "on_disk" and not download.stage):
        return card
    return replace(card, state=download.stage or "downloading", progress=download.fraction, requests=download.waiters)


def _with_pool(card: ModelCard, loadable: Loadable | None, in_pool: Sequence[PooledModel]) -> ModelCard:
    """After an edit a model may have two: the old one finishes its replies while the newest takes over."""
    if not in_pool:
        return card
    newest, requests = in_pool[-1], sum(each.entries[card.spec.name].users for each in in_pool)
    card = replace(card, state="loaded" if newest.model else "loading", progress=newest.progress, requests=requests)
    if not (model := newest.model):
        return card
    return replace(
        card,
        context=model.context if loadable and loadable.loads_like(newest.loadable) else card.context,
        info=model.info,
        device_bytes=sum(model.worker.loaded.device_buffers.values()),
        host_bytes=model.worker.loaded.host_bytes,
        unloads_at=newest.unloads_at,
    )
