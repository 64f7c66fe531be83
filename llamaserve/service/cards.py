"""Describes models without loading them. Apps give a model list only a few seconds."""

import asyncio
import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.model.card import ModelCard
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pool import Pool
from llamaserve.registry.pool.pooled_model import FileVersion, PooledModel, load_settings
from llamaserve.registry.threads import Threads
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
        self._reading = Threads(2)  # each may run a child process

    async def of(self, specs: Sequence[ModelSpec], default: str | None, patience: float) -> list[ModelCard]:
        """A file that takes more than `patience` seconds to read is described in a later answer."""
        files = await asyncio.to_thread(lambda: [self.file(spec) for spec in specs])
        active = {resident.name for resident in self._pool.residents}
        reads = {spec.name: self._read(spec, file) for spec, file in zip(specs, files, strict=True) if file}
        if awaited := [read for name, read in reads.items() if name not in active]:
            await asyncio.wait(awaited, timeout=patience)

        facts = {name: read.result() for name, read in reads.items() if read.done() and not read.exception()}
        residents = self._pool.residents
        cards = []
        for spec, file in zip(specs, files, strict=True):
            card = _card_at_rest(spec, file, facts.get(spec.name, _Facts()), spec.name == default)
            cards.append(_with_residents(card, [resident for resident in residents if resident.name == spec.name]))
        return cards

    def file(self, spec: ModelSpec) -> FileVersion | None:
        path = self._store.local_path(spec)
        return FileVersion.of(path) if path else None

    def keep(self, names: Container[str]) -> None:
        self._facts.keep(names)

    def _read(self, spec: ModelSpec, file: FileVersion) -> asyncio.Task[_Facts]:
        def read(others: Sequence[Plan]) -> _Facts:
            facts = _Facts()
            # One bad file must not fail the list. A request for it gets the error.
            with contextlib.suppress(LlamaserveError):
                facts.info = self._planner.describe(file.path)
                if spec.context == "auto":
                    facts.context = self._planner.plan(spec, file.path, unloading=others).options.context
            return facts

        return self._facts.get(
            spec.name, (load_settings(spec), file), lambda: self._reading.run(read, self._pool.plans)
        )


def _card_at_rest(spec: ModelSpec, file: FileVersion | None, facts: _Facts, is_default: bool) -> ModelCard:
    return ModelCard(
        spec=spec,
        state="on_disk" if file else "not_downloaded",
        context=facts.context if spec.context == "auto" else spec.context,
        info=facts.info,
        is_default=is_default,
        modified=file.modified if file else 0,
    )


def _with_residents(card: ModelCard, residents: Sequence[PooledModel]) -> ModelCard:
    """After an edit a model may have two: the old one finishes its replies while the newest takes over."""
    if not residents:
        return card
    newest = residents[-1]
    card = replace(card, state=newest.state, progress=newest.progress, requests=sum(each.users for each in residents))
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
