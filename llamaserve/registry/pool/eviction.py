"""Finds the memory for a load, by unloading other models if need be.

No lock is held, so a load that is stuck or waits holds up none that fits. A plan counts the loads that have begun,
and is made again if one began or ended meanwhile.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import NamedTuple

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.pooled_model import PooledModel, PoolState

log = logging.getLogger(__name__)


class PoolChanged(asyncio.Event):
    """Wakes its waiters whenever a model gets its plan, finishes loading, falls idle or is gone."""

    def announce(self) -> None:
        self.set()
        self.clear()


class _Holders(NamedTuple):
    """The models that hold memory, or are about to."""

    loaded: list[PooledModel]
    starting: list[PooledModel]


class Eviction:
    def __init__(
        self,
        loader: Loader,
        models: Collection[PooledModel],
        changed: PoolChanged,
        drain: Callable[[PooledModel, str], None],
    ) -> None:
        self._loader, self._models, self._changed, self._drain = loader, models, changed, drain

    async def make_room(self, wanted: PooledModel, spec: ModelSpec) -> Plan:
        """Unloads other models until the plan is as good as it would be with none, and returns that plan."""
        while any(_must_wait_for(other, wanted) for other in takewhile(lambda each: each is not wanted, self._models)):
            await self._changed.wait()
        while True:
            holders = self._memory_holders()
            plan = await self._plan_beside(holders, wanted, spec)
            if plan and holders == self._memory_holders():
                return plan
            try:
                while holders == self._memory_holders():
                    self._evict_for(wanted, holders)
                    await self._changed.wait()
            finally:
                for paused in self._paused():
                    paused.move(PoolState.READY)
                self._changed.announce()

    async def _plan_beside(self, holders: _Holders, wanted: PooledModel, spec: ModelSpec) -> Plan | None:
        """Returns a plan that leaves the other models loaded, or None if unloading them would give a better one."""
        files, plan = wanted.loadable.files, None
        loaded = [each.model.plan for each in holders.loaded if each.model]
        starting = [each.plan for each in holders.starting if each.plan]
        if loaded or starting:
            with contextlib.suppress(DoesNotFit):
                plan = await self._loader.plan(spec, files, loaded, (), starting)
                if not plan.reduced:
                    return plan
        # A model that can never fit fails here, before it has cost any other its place.
        best = await self._loader.plan(spec, files, (), [*loaded, *starting])
        if not (loaded or starting):
            return best
        return plan if plan and plan.options == best.options and not plan.paged else None

    def _evict_for(self, wanted: PooledModel, holders: _Holders) -> None:
        """Unloads one idle model, or else pauses a busy one so that it falls idle."""
        if not wanted.users:
            self._drain(wanted, "since nobody waits for it any more")
        if not wanted.users or holders.starting:  # what a load takes is known only when it has ended
            return
        idle = [pooled for pooled in holders.loaded if not pooled.users]
        # One that is leaving anyway comes first, then the least recently used.
        first = min(idle or holders.loaded, key=lambda pooled: (not pooled.is_leaving, pooled.last_used))
        if first.loadable not in wanted.displaced:
            wanted.displaced.append(first.loadable)
        if idle:
            self._drain(first, f"to make room for {wanted.name}")
        elif first.state is PoolState.READY and not self._paused():
            log.info("%s waits for %s to finish its replies, since both do not fit", wanted.name, first.name)
            first.move(PoolState.PAUSED)

    def _memory_holders(self) -> _Holders:
        planned = [pooled for pooled in self._models if pooled.plan]
        return _Holders([each for each in planned if each.model], [each for each in planned if not each.model])

    def _paused(self) -> list[PooledModel]:
        return [pooled for pooled in self._models if pooled.state is PoolState.PAUSED]


def _must_wait_for(earlier: PooledModel, wanted: PooledModel) -> bool:
    """Returns whether `wanted` may not be planned yet, because of a model that was asked for before it."""
    if not earlier.plan:  # else steady requests for a model that it has evicted could keep it waiting for ever
        return any(map(wanted.loadable.loads_like, earlier.displaced))
    # An earlier load of this model may still be saving its cache, or hold a node, which serves one at a time.
    is_old_self = earlier.is_leaving and earlier.loadable.files.path == wanted.loadable.files.path
    return is_old_self and bool(wanted.loadable.spec.rpc or not earlier.users)
