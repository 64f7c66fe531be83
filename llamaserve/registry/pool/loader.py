"""The steps from a catalog entry to a running worker. The pool decides when each is taken."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from llamaserve.core import wire
from llamaserve.core.errors import DoesNotFit, RanOutOfMemory
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.threads import in_daemon_thread
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.registry.pool.worker_process import WorkerProcess

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_MOST_PLANNING = 8  # each may run a child process, and one that is stuck must not hold up the others


class Loader:
    def __init__(self, store: ModelStore, planner: Planner, resources: wire.Resources) -> None:
        self._store = store
        self._planner = planner
        self._resources = resources
        self._planning = asyncio.Semaphore(_MOST_PLANNING)

    async def check(self, loadable: Loadable) -> None:
        """Names what is wrong with a file before the engine is asked."""
        await self._on_thread(partial(self._store.check, loadable.spec, loadable.files))

    async def plan(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        loaded: Sequence[Plan],
        unloading: Sequence[Plan],
        starting: Sequence[Plan] = (),
    ) -> Plan:
        others = {"loaded": loaded, "unloading": unloading, "starting": starting}
        return await self._on_thread(partial(self._planner.plan, spec, files, None, **others))

    async def with_context(self, loadable: Loadable, wanted: int, others: Sequence[Plan]) -> ModelSpec:
        """The entry with a longer context than `auto` gives, if the model was trained for it and it fits as well."""
        spec, files = loadable.spec, loadable.files
        if spec.context != "auto" or not wanted:
            return spec
        wanted = min(wanted, (await self._on_thread(partial(self._planner.describe, files))).trained_context)
        longer = spec.model_copy(update={"context": wanted})
        with suppress(DoesNotFit):
            usual = await self.plan(spec, files, (), others)
            if usual.options.context < wanted:
                plan = await self.plan(longer, files, (), others)
                return (
                    longer
                    if plan.paged <= usual.paged and plan.options.gpu_layers >= usual.options.gpu_layers
                    else spec
                )
        return spec

    async def _on_thread(self, work: Callable[[], Result]) -> Result:
        async with self._planning:
            return await asyncio.wrap_future(in_daemon_thread(work))

    async def start(self, spec: ModelSpec, plan: Plan, report: Callable[[float], None]) -> RunningModel:
        """Loads by `plan`, or by the first smaller one that works."""
        info = await self._on_thread(partial(self._planner.describe, plan.options.files, spec))
        attempt = plan
        while True:
            load = wire.Load(attempt, spec.speculation, self._resources)
            try:
                worker = await WorkerProcess.start(spec.name, load, report)
                break
            except (DoesNotFit, RanOutOfMemory) as error:
                smaller = await self._on_thread(partial(self._planner.smaller, spec, attempt))
                if smaller is None:
                    raise
                log.warning(
                    "%s did not load with %s, so a smaller plan is tried: %s", spec.name, _summary(attempt), error
                )
                attempt = replace(smaller, notices=(*smaller.notices, _smaller_notice(plan, smaller)))
        return RunningModel(worker, attempt, info, (*attempt.notices, *worker.loaded.notices))


def _smaller_notice(failed: Plan, smaller: Plan) -> Notice:
    message = f"The model did not load with {_summary(failed)}, so it runs with {_summary(smaller)}."
    return Notice("smaller_plan", f"{message} Close other programs that use the memory, then reload the model.")


def _summary(plan: Plan) -> str:
    options = plan.options
    return f"context {options.context}, kv_cache {options.kv_cache} and gpu_layers {options.gpu_layers}"
