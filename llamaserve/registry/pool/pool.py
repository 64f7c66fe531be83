"""Keeps the loaded models. Each has one task that finds its memory, loads it and waits for its worker's exit."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping

from llamaserve.core.errors import LlamaserveError, ShuttingDown, WorkerDied
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import LoadHints
from llamaserve.registry.pool.backoff import Backoff
from llamaserve.registry.pool.eviction import Eviction, PoolChanged
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pooled_model import EntryUse, PooledModel, PoolState, RunningModel

log = logging.getLogger(__name__)

LookUp = Callable[[Collection[str]], Awaitable[Mapping[str, Loadable]]]


class Pool:
    def __init__(self, loader: Loader, clock: Callable[[], float] = time.time) -> None:
        self._loader = loader
        self._clock = clock
        self._backoff = Backoff(clock)
        self._tasks: dict[PooledModel, asyncio.Task[None]] = {}  # oldest first; of those alike, all but one are leaving
        self._changed = PoolChanged()
        self._eviction = Eviction(loader, self._tasks.keys(), self._changed, self._drain)
        self._closed = False

    @property
    def models(self) -> list[PooledModel]:
        return list(self._tasks)

    @property
    def plans(self) -> list[Plan]:
        return [pooled.model.plan for pooled in self._tasks if pooled.model]

    @contextlib.asynccontextmanager
    async def lease(self, wanted: Loadable, hints: LoadHints | None = None) -> AsyncIterator[RunningModel]:
        """Loads the model unless one that loads alike is there, and keeps it until the block ends."""
        pooled, use, model = await self._acquire(wanted, hints or LoadHints())
        try:
            yield model
        finally:
            self._release(pooled, use)

    async def can_have_context(self, loadable: Loadable, context: int) -> bool:
        """Returns whether a request that wants this context would get it, by a new load if need be."""
        return await self._loader.can_have_context(loadable, context, self.plans)

    def replied(self, loadable: Loadable) -> None:
        """Ends the model's run of deaths. Only a whole reply shows that a model works, and a load does not."""
        self._backoff.reset(loadable)

    async def unload(self, name: str, reason: str = "on request") -> None:
        """Unloads a model. It waits for an idle one to go, while a busy one goes after its last reply."""
        models = [pooled for pooled in self._tasks if name in pooled.entries]
        for pooled in models:
            self._drain(pooled, reason)
        if idle := [self._tasks[pooled] for pooled in models if not pooled.users]:
            await asyncio.wait(idle)

    async def sweep(self, look_up: LookUp) -> None:
        """Unloads the models that have been idle too long, or that the catalog no longer describes."""
        known = [(pooled, name) for pooled in self._tasks for name in pooled.entries]
        current = await look_up({name for _, name in known})
        for pooled, name in known:
            if pooled in self._tasks:
                self._apply_entry(pooled, name, current.get(name))
                self._expire_if_idle(pooled, name)

    async def close(self) -> None:
        """Stops every worker. A request that still runs or waits gets ShuttingDown."""
        self._closed = True
        for pooled in self.models:
            self._drain(pooled, "since the server is stopping")
            self._stop(pooled)
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _acquire(self, wanted: Loadable, hints: LoadHints) -> tuple[PooledModel, EntryUse, RunningModel]:
        """Waits for a running model that suits the request, and counts the request among its users."""
        while True:
            pooled = self._find_or_load(wanted, hints)
            if pooled.state is PoolState.PAUSED:
                await self._changed.wait()
                continue
            was_idle = pooled.model and not pooled.users
            use = self._add_user(pooled, wanted.spec, hints)
            try:
                await pooled.settled.wait()
                model = pooled.model
                if model is None:
                    raise pooled.error or ShuttingDown()
                if await self._needs_longer_context(pooled, model, hints.context or 0):
                    self._drain(pooled, f"to load it again with the context of {hints.context} that a request wants")
                # A worker that died while idle should cost no request, even if the news has not come yet.
                elif not was_idle or await model.worker.responds():
                    return pooled, use, model
            except BaseException:
                self._release(pooled, use)
                raise
            self._release(pooled, use)

    def _find_or_load(self, wanted: Loadable, hints: LoadHints) -> PooledModel:
        """Returns the model in the pool that loads like `wanted`, and starts its load if there is none."""
        if self._closed:
            raise ShuttingDown
        for pooled in self.models:
            self._apply_entry(pooled, wanted.spec.name, wanted)
        for pooled in self._tasks:
            if not pooled.is_leaving and pooled.loadable.loads_like(wanted):
                return pooled
        self._backoff.check(wanted)
        pooled = PooledModel(wanted, self._clock(), hints.context or 0)
        self._tasks[pooled] = asyncio.create_task(self._run_model(pooled))
        self._tasks[pooled].add_done_callback(lambda _: self._forget(pooled))
        return pooled

    async def _needs_longer_context(self, pooled: PooledModel, model: RunningModel, context: int) -> bool:
        """Returns whether a new load would come closer to the context that a request wants."""
        if context <= model.context or context == pooled.wanted_context:
            return False
        longer = min(context, model.info.trained_context)
        if longer > model.context and await self.can_have_context(pooled.loadable, longer):
            return pooled in self._tasks
        pooled.wanted_context = context  # so that the next such request is not planned again
        return False

    def _add_user(self, pooled: PooledModel, spec: ModelSpec, hints: LoadHints) -> EntryUse:
        use = pooled.entries.setdefault(spec.name, EntryUse(spec, self._clock()))
        use.keep_alive = use.keep_alive if hints.keep_alive is None else hints.keep_alive
        use.users += 1
        pooled.users += 1
        return use

    def _release(self, pooled: PooledModel, use: EntryUse) -> None:
        use.users -= 1
        pooled.users -= 1
        pooled.last_used = use.last_used = self._clock()
        if use.keep_alive == 0:
            self._expire_if_idle(pooled, use.spec.name)
        if not pooled.users:
            self._changed.announce()
            if pooled.is_leaving:
                self._stop(pooled)

    def _apply_entry(self, pooled: PooledModel, name: str, now: Loadable | None) -> None:
        """Gives a model the current catalog entry of this name, or removes the entry if it no longer loads alike."""
        if pooled.model and not pooled.model.worker.alive:
            pooled.move(PoolState.STOPPING)
        elif name in pooled.entries and now and now.loads_like(pooled.loadable):
            pooled.entries[name].spec = now.spec
        elif name in pooled.entries:
            self._remove_entry(
                pooled, name, now.reload_reason(pooled.loadable) if now else "since its entry or file has gone"
            )

    def _expire_if_idle(self, pooled: PooledModel, name: str) -> None:
        use = pooled.entries.get(name)
        if pooled.model and use and use.expires_at <= self._clock():
            self._remove_entry(pooled, name, use.why_expired)

    def _remove_entry(self, pooled: PooledModel, name: str, reason: str) -> None:
        """Takes one catalog entry off a worker. The worker is unloaded with its last entry."""
        if len(pooled.entries) > 1:
            del pooled.entries[name]
        else:
            self._drain(pooled, reason)

    def _drain(self, pooled: PooledModel, reason: str) -> None:
        """Takes no more requests for a model, and stops it once it has none."""
        if not pooled.is_leaving:
            log.info("Unloading %s %s", pooled.name, reason)
            pooled.move(PoolState.DRAINING)
            if not pooled.users:
                self._stop(pooled)

    def _stop(self, pooled: PooledModel) -> None:
        if pooled.state is not PoolState.STOPPING:
            pooled.move(PoolState.STOPPING)
            if pooled.model:
                pooled.model.worker.stop(carries_over=not self._closed)
            else:
                self._tasks[pooled].cancel()

    def _forget(self, pooled: PooledModel) -> None:
        del self._tasks[pooled]
        pooled.move(PoolState.STOPPING)
        pooled.settled.set()
        self._changed.announce()

    async def _run_model(self, pooled: PooledModel) -> None:
        try:
            model = await self._load(pooled)
            await model.worker.wait()
        except Exception as error:
            pooled.move(PoolState.STOPPING)
            pooled.error = error
            log.error("%s: %s", pooled.name, error, exc_info=not isinstance(error, LlamaserveError))
            if isinstance(error, WorkerDied):
                self._backoff.record_death(pooled.loadable, error)

    async def _load(self, pooled: PooledModel) -> RunningModel:
        began = self._clock()
        log.info("Loading %s, since it was asked for and no worker has its files and settings", pooled.name)
        await self._loader.check(pooled.loadable)
        spec = await self._loader.lengthen_context(pooled.loadable, pooled.wanted_context, self.plans)
        pooled.plan = await self._eviction.make_room(pooled, spec)
        self._changed.announce()
        model = pooled.model = await self._loader.start(spec, pooled.plan, pooled.report)
        log.info("Loaded %s with a context of %d tokens, in %.1f s", pooled.name, model.context, self._clock() - began)
        for notice in model.notices:
            log.warning("%s: %s", pooled.name, notice.message)
        if pooled.state is PoolState.LOADING:
            pooled.move(PoolState.READY)
        pooled.progress, pooled.last_used = None, self._clock()
        for use in pooled.entries.values():
            use.last_used = pooled.last_used
        pooled.settled.set()
        self._changed.announce()
        return model
