"""Which models are loaded. Each has one task that makes room for it, loads it and waits for its exit."""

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
from llamaserve.registry.pool.eviction import Changes, Eviction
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
        self._changed = Changes()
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

    def replied(self, loadable: Loadable) -> None:
        """Only a whole reply shows that a model works."""
        self._backoff.worked(loadable)

    async def unload(self, name: str, reason: str = "on request") -> None:
        """Waits for an idle model to go. A busy one goes after its last reply."""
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
                self._update(pooled, name, current.get(name))
                self._expire(pooled, name)

    async def close(self) -> None:
        """Stops every worker. A request that still runs or waits gets ShuttingDown."""
        self._closed = True
        for pooled in self.models:
            self._drain(pooled, "since the server is stopping")
            self._stop(pooled)
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    async def _acquire(self, wanted: Loadable, hints: LoadHints) -> tuple[PooledModel, EntryUse, RunningModel]:
        while True:
            pooled = self._pooled_for(wanted, hints)
            if pooled.state is PoolState.PAUSED:
                await self._changed.wait()
                continue
            was_idle = pooled.model and not pooled.users
            use = self._hold(pooled, wanted.spec, hints)
            try:
                await pooled.settled.wait()
                if (model := pooled.model) is None:
                    raise pooled.error or ShuttingDown()
                if await self._should_grow(pooled, model, hints.context or 0):
                    self._drain(pooled, f"to load it again with the context of {hints.context} that a request wants")
                # A worker that died while idle should cost no request, even if the news has not come yet.
                elif not was_idle or await model.worker.responds():
                    return pooled, use, model
            except BaseException:
                self._release(pooled, use)
                raise
            self._release(pooled, use)

    def _pooled_for(self, wanted: Loadable, hints: LoadHints) -> PooledModel:
        if self._closed:
            raise ShuttingDown
        for pooled in self.models:
            self._update(pooled, wanted.spec.name, wanted)
        if alike := [pooled for pooled in self._tasks if not pooled.is_leaving and pooled.loadable.loads_like(wanted)]:
            return alike[0]
        self._backoff.check(wanted)
        pooled = PooledModel(wanted, self._clock(), hints.context or 0)
        self._tasks[pooled] = asyncio.create_task(self._run(pooled))
        self._tasks[pooled].add_done_callback(lambda _: self._forget(pooled))
        return pooled

    async def _should_grow(self, pooled: PooledModel, model: RunningModel, context: int) -> bool:
        if context <= model.context or context == pooled.wanted_context:
            return False
        longer = (await self._loader.with_context(pooled.loadable, context, self.plans)).context
        if not (grows := longer != "auto" and longer > model.context):
            pooled.wanted_context = context
        return grows and pooled in self._tasks

    def _hold(self, pooled: PooledModel, spec: ModelSpec, hints: LoadHints) -> EntryUse:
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
            self._expire(pooled, use.spec.name)
        if not pooled.users:
            self._changed.announce()
            if pooled.is_leaving:
                self._stop(pooled)

    def _update(self, pooled: PooledModel, name: str, now: Loadable | None) -> None:
        if pooled.model and not pooled.model.worker.alive:
            pooled.move(PoolState.STOPPING)
        elif name in pooled.entries and now and now.loads_like(pooled.loadable):
            pooled.entries[name].spec = now.spec
        elif name in pooled.entries:
            self._leave(pooled, name, now.change_from(pooled.loadable) if now else "since its entry or file has gone")

    def _expire(self, pooled: PooledModel, name: str) -> None:
        if pooled.model and (use := pooled.entries.get(name)) and use.expires_at <= self._clock():
            self._leave(pooled, name, use.why_expired)

    def _leave(self, pooled: PooledModel, name: str, reason: str) -> None:
        """The worker goes with the last of its entries."""
        if len(pooled.entries) > 1:
            del pooled.entries[name]
        else:
            self._drain(pooled, reason)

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
        self._changed.announce()

    async def _run(self, pooled: PooledModel) -> None:
        try:
            model = await self._load(pooled)
            await model.worker.wait()
        except Exception as error:
            pooled.move(PoolState.STOPPING)
            pooled.error = error
            log.error("%s: %s", pooled.name, error, exc_info=not isinstance(error, LlamaserveError))
            if isinstance(error, WorkerDied):
                self._backoff.died(pooled.loadable, error)

    async def _load(self, pooled: PooledModel) -> RunningModel:
        began = self._clock()
        log.info("Loading %s, since it was asked for and no worker has its files and settings", pooled.name)
        await self._loader.check(pooled.loadable)
        spec = await self._loader.with_context(pooled.loadable, pooled.wanted_context, self.plans)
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
