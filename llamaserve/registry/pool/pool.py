"""Which models are loaded. Each has one task that fetches it, makes room, loads it and waits for its exit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping

from llamaserve.core.errors import DoesNotFit, LlamaserveError, ShuttingDown, WorkerDied
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.backoff import Backoff
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pooled_model import PooledModel, PoolState, RunningModel

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, loader: Loader, clock: Callable[[], float] = time.time) -> None:
        self._loader = loader
        self._clock = clock
        self._backoff = Backoff(clock)
        self._tasks: dict[PooledModel, asyncio.Task[None]] = {}  # oldest first; at most one of a name is not leaving
        self._loading = asyncio.Lock()  # one load at a time, since each changes the memory that the next plans for
        self._changed = asyncio.Event()  # a model has become idle, or has gone
        self._closed = False

    @property
    def models(self) -> list[PooledModel]:
        return list(self._tasks)

    @property
    def plans(self) -> list[Plan]:
        return [pooled.model.plan for pooled in self._tasks if pooled.model]

    @contextlib.asynccontextmanager
    async def lease(self, spec: ModelSpec, files: ModelFiles | None = None) -> AsyncIterator[RunningModel]:
        """Loads the model if need be, or again if `files` are not its own, and keeps it until the block ends."""
        for loaded in self._loaded() if files else ():
            if loaded.name == spec.name and loaded.model and loaded.model.plan.options.files != files:
                self._drain(loaded, "since its files have changed")
        pooled, model = await self._acquire(spec)
        try:
            yield model
            self._backoff.worked(spec)
        finally:
            self._release(pooled)

    async def unload(self, name: str) -> None:
        """Waits for an idle model to go. A busy one goes after its last reply."""
        models = [pooled for pooled in self._tasks if pooled.name == name]
        for pooled in models:
            self._drain(pooled, "on request")
        if idle := [self._tasks[pooled] for pooled in models if not pooled.users]:
            await asyncio.wait(idle)

    def sweep(self, specs: Mapping[str, ModelSpec]) -> None:
        """Unloads the models that have been idle too long, or that the catalog no longer describes."""
        for pooled in self.models:
            self._update(pooled, specs.get(pooled.name))
            if (deadline := pooled.unloads_at) is not None and deadline <= self._clock():
                self._drain(pooled, "after idle_unload")

    async def close(self) -> None:
        """Stops every worker. A request that still runs or waits gets ShuttingDown."""
        self._closed = True
        for pooled in self.models:
            self._stop(pooled)
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _acquire(self, spec: ModelSpec) -> tuple[PooledModel, RunningModel]:
        while True:
            pooled = self._pooled_for(spec)
            if pooled.state is PoolState.PAUSED:
                await self._changed.wait()
                continue
            was_idle = pooled.model and not pooled.users
            pooled.users += 1
            try:
                await pooled.settled.wait()
                if pooled.model is None:
                    raise pooled.error or ShuttingDown()
                # A worker that died while idle should cost no request, even if the news has not come yet.
                if not was_idle or await pooled.model.worker.responds():
                    return pooled, pooled.model
            except BaseException:
                self._release(pooled)
                raise
            self._release(pooled)

    def _release(self, pooled: PooledModel) -> None:
        pooled.users -= 1
        pooled.last_used = self._clock()
        if not pooled.users:
            self._announce()
            if pooled.is_leaving:
                self._stop(pooled)

    def _pooled_for(self, spec: ModelSpec) -> PooledModel:
        if self._closed:
            raise ShuttingDown
        for pooled in self._tasks:
            if pooled.name == spec.name:
                self._update(pooled, spec)
                if not pooled.is_leaving:
                    return pooled
        self._backoff.check(spec)
        pooled = PooledModel(spec, last_used=self._clock())
        self._tasks[pooled] = asyncio.create_task(self._run(pooled))
        self._tasks[pooled].add_done_callback(lambda _: self._forget(pooled))
        return pooled

    def _update(self, pooled: PooledModel, spec: ModelSpec | None) -> None:
        if pooled.model and not pooled.model.worker.alive:
            pooled.move(PoolState.STOPPING)
        elif spec and pooled.serves(spec):
            pooled.spec = spec
        else:
            self._drain(pooled, "since its catalog entry or its file has changed")

    def _drain(self, pooled: PooledModel, reason: str) -> None:
        if not pooled.is_leaving:
            log.info("Unloading %s %s", pooled.name, reason)
            pooled.move(PoolState.DRAINING)
            if not pooled.users:
                self._stop(pooled)

    def _stop(self, pooled: PooledModel) -> None:
        if pooled.state is not PoolState.STOPPING:
            pooled.move(PoolState.STOPPING)
            if pooled.model:
                pooled.model.worker.stop()
            else:
                self._tasks[pooled].cancel()

    def _forget(self, pooled: PooledModel) -> None:
        del self._tasks[pooled]
        pooled.move(PoolState.STOPPING)
        pooled.settled.set()
        self._announce()

    async def _run(self, pooled: PooledModel) -> None:
        try:
            model = await self._load(pooled)
            await model.worker.wait()
        except Exception as error:
            pooled.move(PoolState.STOPPING)
            pooled.error = error
            log.error("%s: %s", pooled.name, error, exc_info=not isinstance(error, LlamaserveError))
            if isinstance(error, WorkerDied):
                self._backoff.died(pooled.spec, error)

    async def _load(self, pooled: PooledModel) -> RunningModel:
        files = await self._loader.fetch(pooled.spec, pooled.report)
        pooled.report("loading")
        async with self._loading:
            plan = await self._make_room(pooled, files)
            model = pooled.model = await self._loader.start(pooled.spec, plan, pooled.report)
        log.info("Loaded %s with a context of %d tokens", pooled.name, model.context)
        for notice in model.notices:
            log.warning("%s: %s", pooled.name, notice.message)
        pooled.report("loaded")
        if pooled.state is PoolState.LOADING:
            pooled.move(PoolState.READY)
        pooled.last_used = self._clock()
        pooled.settled.set()
        return model

    async def _make_room(self, wanted: PooledModel, files: ModelFiles) -> Plan:
        """Unloads other models until the plan is as good as it would be with none."""
        spec = wanted.spec
        # An earlier load of this name may still be saving its cache, or hold a node, which serves one at a time.
        while any(old.name == spec.name and (spec.rpc or not old.users) for old in self._loaded()):
            await self._changed.wait()
        others = self.plans
        # A model that can never fit fails here, before it has cost any other its place.
        best = await self._loader.plan(spec, files, loaded=(), unloading=others)
        if not others:
            return best
        while others := self.plans:
            with contextlib.suppress(DoesNotFit):
                plan = await self._loader.plan(spec, files, loaded=others, unloading=())
                if not plan.reduced or (plan.options == best.options and not plan.paged):
                    return plan
            try:
                while self.plans == others:
                    self._evict_for(wanted)
                    await self._changed.wait()
            finally:
                for paused in self._paused():
                    paused.move(PoolState.READY)
                self._announce()
        return await self._loader.plan(spec, files, loaded=(), unloading=())

    def _evict_for(self, wanted: PooledModel) -> None:
        loaded = self._loaded()
        idle = [pooled for pooled in loaded if not pooled.users]
        # One that is leaving anyway comes first, then the least recently used.
        first = min(idle or loaded, key=lambda pooled: (not pooled.is_leaving, pooled.last_used))
        if not wanted.users:
            self._drain(wanted, "since nobody waits for it any more")
        elif idle:
            self._drain(first, f"to make room for {wanted.name}")
        elif first.state is PoolState.READY and not self._paused():
            log.info("%s waits for %s to finish its replies, since both do not fit", wanted.name, first.name)
            first.move(PoolState.PAUSED)

    def _loaded(self) -> list[PooledModel]:
        return [pooled for pooled in self._tasks if pooled.model]

    def _paused(self) -> list[PooledModel]:
        return [pooled for pooled in self._tasks if pooled.state is PoolState.PAUSED]

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
