"""Which models are loaded. Each has one task that fetches it, makes room, loads it and sees its worker out."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from llamaserve.core.errors import DoesNotFit, LlamaserveError, ShuttingDown, WorkerDied
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.backoff import Backoff
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pooled_model import PooledModel, RunningModel

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, loader: Loader, clock: Callable[[], float] = time.time) -> None:
        self._loader = loader
        self._clock = clock
        self._backoff = Backoff(clock)
        self._tasks: dict[PooledModel, asyncio.Task[None]] = {}  # oldest first; at most one of a name is not leaving
        self._loading = asyncio.Lock()  # one load at a time, since each changes the memory that the next plans for
        self._changed = asyncio.Event()  # a model has become idle, or has gone
        self._draining: PooledModel | None = None  # new requests wait, or steady traffic would keep it loaded for ever
        self._closed = False

    @property
    def residents(self) -> list[PooledModel]:
        return list(self._tasks)

    @property
    def plans(self) -> list[Plan]:
        return [resident.model.plan for resident in self._tasks if resident.model]

    @contextlib.asynccontextmanager
    async def lease(self, spec: ModelSpec) -> AsyncIterator[RunningModel]:
        """Loads the model if need be, and keeps it loaded until the block ends."""
        resident, model = await self._acquire(spec)
        try:
            yield model
            self._backoff.worked(spec)
        finally:
            self._release(resident)

    async def unload(self, name: str) -> None:
        """Waits for an idle model to go. A busy one goes after its last reply."""
        residents = [resident for resident in self._tasks if resident.name == name]
        for resident in residents:
            self._dismiss(resident, "on request")
        if idle := [self._tasks[resident] for resident in residents if not resident.users]:
            await asyncio.wait(idle)

    def sweep(self, specs: Mapping[str, ModelSpec]) -> None:
        """Unloads the models that have been idle too long, or that the catalog no longer describes."""
        for resident in self.residents:
            self._follow(resident, specs.get(resident.name))
            if (deadline := resident.unloads_at) is not None and deadline <= self._clock():
                self._dismiss(resident, "after idle_unload")

    async def close(self) -> None:
        """Stops every worker. A request that still runs or waits gets ShuttingDown."""
        self._closed = True
        for resident in self.residents:
            resident.leaving = True
            self._stop(resident)
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _acquire(self, spec: ModelSpec) -> tuple[PooledModel, RunningModel]:
        while True:
            resident = self._resident_for(spec)
            if resident is self._draining:
                await self._changed.wait()
                continue
            was_idle = resident.model and not resident.users
            resident.users += 1
            try:
                await resident.settled.wait()
                if resident.model is None:
                    raise resident.error or ShuttingDown()
                # A worker that died while idle should cost no request, even if the news has not come yet.
                if not was_idle or await resident.model.worker.responds():
                    return resident, resident.model
            except BaseException:
                self._release(resident)
                raise
            self._release(resident)

    def _release(self, resident: PooledModel) -> None:
        resident.users -= 1
        resident.last_used = self._clock()
        if not resident.users:
            self._announce()
            if resident.leaving:
                self._stop(resident)

    def _resident_for(self, spec: ModelSpec) -> PooledModel:
        if self._closed:
            raise ShuttingDown
        for resident in self._tasks:
            if resident.name == spec.name:
                self._follow(resident, spec)
                if not resident.leaving:
                    return resident
        self._backoff.check(spec)
        resident = PooledModel(spec, last_used=self._clock())
        self._tasks[resident] = asyncio.create_task(self._host(resident))
        self._tasks[resident].add_done_callback(lambda _: self._forget(resident))
        return resident

    def _follow(self, resident: PooledModel, spec: ModelSpec | None) -> None:
        if resident.model and not resident.model.worker.alive:
            resident.leaving = True
        elif spec and resident.serves(spec):
            resident.spec = spec
        else:
            self._dismiss(resident, "since its catalog entry or its file has changed")

    def _dismiss(self, resident: PooledModel, reason: str) -> None:
        if not resident.leaving:
            log.info("Unloading %s %s", resident.name, reason)
            resident.leaving = True
            if not resident.users:
                self._stop(resident)

    def _stop(self, resident: PooledModel) -> None:
        if resident.model:
            resident.model.worker.stop()
        elif (task := self._tasks.get(resident)) and not task.cancelling():
            task.cancel()

    def _forget(self, resident: PooledModel) -> None:
        del self._tasks[resident]
        resident.settled.set()
        self._announce()

    async def _host(self, resident: PooledModel) -> None:
        try:
            model = await self._load(resident)
            await model.worker.wait()
        except Exception as error:
            resident.leaving, resident.error = True, error
            log.error("%s: %s", resident.name, error, exc_info=not isinstance(error, LlamaserveError))
            if isinstance(error, WorkerDied):
                self._backoff.died(resident.spec, error)

    async def _load(self, resident: PooledModel) -> RunningModel:
        path = await self._loader.fetch(resident.spec, resident.report)
        resident.report("loading")
        async with self._loading:
            plan = await self._make_room(resident, path)
            model = resident.model = await self._loader.start(resident.spec, plan, resident.report)
        log.info("Loaded %s with a context of %d tokens", resident.name, model.context)
        for notice in model.notices:
            log.warning("%s: %s", resident.name, notice.message)
        resident.report("loaded")
        resident.last_used = self._clock()
        resident.settled.set()
        return model

    async def _make_room(self, newcomer: PooledModel, path: Path) -> Plan:
        """Unloads other models until the plan is as good as it would be with none."""
        spec = newcomer.spec
        # An earlier load of this name may still be saving its cache, or hold a node, which serves one at a time.
        while any(old.name == spec.name and (spec.rpc or not old.users) for old in self._loaded()):
            await self._changed.wait()
        others = self.plans
        # A model that can never fit fails here, before it has cost any other its place.
        best = await self._loader.plan(spec, path, loaded=(), unloading=others)
        if not others:
            return best
        while others := self.plans:
            with contextlib.suppress(DoesNotFit):
                plan = await self._loader.plan(spec, path, loaded=others, unloading=())
                if not plan.reduced or plan.options == best.options:
                    return plan
            try:
                while self.plans == others:
                    self._evict_for(newcomer)
                    await self._changed.wait()
            finally:
                self._draining = None
                self._announce()
        return await self._loader.plan(spec, path, loaded=(), unloading=())

    def _evict_for(self, newcomer: PooledModel) -> None:
        loaded = self._loaded()
        idle = [resident for resident in loaded if not resident.users]
        # One that is leaving anyway comes first, then the least recently used.
        first = min(idle or loaded, key=lambda resident: (not resident.leaving, resident.last_used))
        if not newcomer.users:
            self._dismiss(newcomer, "since nobody waits for it any more")
        elif idle:
            self._dismiss(first, f"to make room for {newcomer.name}")
        elif not self._draining:
            log.info("%s waits for %s to finish its replies, since both do not fit", newcomer.name, first.name)
            self._draining = first

    def _loaded(self) -> list[PooledModel]:
        return [resident for resident in self._tasks if resident.model]

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
