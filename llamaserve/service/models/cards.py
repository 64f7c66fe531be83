"""Describes models without loading them. Apps give a model list only a few seconds."""

import asyncio
import contextlib
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.card import ModelCard
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import PooledModel, load_settings
from llamaserve.service.task_cache import TaskCache


@dataclass
class _Facts:
    info: ModelInfo | None = None
    context: int | None = None


class Cards:
    def __init__(self, store: ModelStore, planner: Planner, pool: Pool) -> None:
        self._store = store
        self._planner = planner
        self._pool = pool
        self._facts: TaskCache[_Facts] = TaskCache()
        self._reading = ThreadPoolExecutor(2)  # each may run a child process

    async def of(self, specs: Sequence[ModelSpec], default: str | None, patience: float) -> list[ModelCard]:
        """A file that takes more than `patience` seconds to read is described in a later answer."""
        found = await asyncio.to_thread(lambda: [self._store.local_files(spec) for spec in specs])
        active = {pooled.name for pooled in self._pool.models}
        reads = {spec.name: self._read(spec, files) for spec, files in zip(specs, found, strict=True) if files}
        if awaited := [read for name, read in reads.items() if name not in active]:
            await asyncio.wait(awaited, timeout=patience)

        facts = {name: read.result() for name, read in reads.items() if read.done() and not read.exception()}
        in_pool = self._pool.models
        cards = []
        for spec, files in zip(specs, found, strict=True):
            card = _card_at_rest(spec, files, facts.get(spec.name, _Facts()), spec.name == default)
            cards.append(_with_pool(card, [pooled for pooled in in_pool if pooled.name == spec.name]))
        return cards

    def keep(self, names: Container[str]) -> None:
        self._facts.keep(names)

    def _read(self, spec: ModelSpec, files: ModelFiles) -> asyncio.Future[_Facts]:
        def read(others: Sequence[Plan]) -> _Facts:
            facts = _Facts()
            # One bad file must not fail the list. A request for it gets the error.
            with contextlib.suppress(LlamaserveError):
                facts.info = self._planner.describe(files)
                if spec.context == "auto":
                    facts.context = self._planner.plan(spec, files, unloading=others).options.context
            return facts

        return self._facts.get(
            spec.name,
            (load_settings(spec), files),
            lambda: asyncio.wrap_future(self._reading.submit(read, self._pool.plans)),
        )


def _card_at_rest(spec: ModelSpec, files: ModelFiles | None, facts: _Facts, is_default: bool) -> ModelCard:
    return ModelCard(
        spec=spec,
        state="on_disk" if files else "not_downloaded",
        context=facts.context if spec.context == "auto" else spec.context,
        info=facts.info,
        sees=bool(files and files.projector),
        is_default=is_default,
        modified=files.modified if files else 0,
    )


def _with_pool(card: ModelCard, in_pool: Sequence[PooledModel]) -> ModelCard:
    """After an edit a model may have two: the old one finishes its replies while the newest takes over."""
    if not in_pool:
        return card
    newest = in_pool[-1]
    card = replace(card, state=newest.stage, progress=newest.progress, requests=sum(each.users for each in in_pool))
    if not (model := newest.model):
        return card
    return replace(
        card,
        context=model.context if newest.serves(card.spec) else card.context,
        info=model.info,
        device_bytes=sum(model.worker.loaded.device_buffers.values()),
        host_bytes=model.worker.loaded.host_bytes,
        unloads_at=newest.unloads_at,
    )
