"""The steps from a catalog entry to a running worker. The pool decides when each is taken."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from llamaserve.core import wire
from llamaserve.core.errors import DoesNotFit, RanOutOfMemory
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.card import ModelState
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.threads import in_daemon_thread
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.registry.pool.worker_process import WorkerProcess

log = logging.getLogger(__name__)
Report = Callable[[ModelState, float], None]


class Loader:
    def __init__(self, store: ModelStore, planner: Planner, resources: wire.Resources) -> None:
        self._store = store
        self._planner = planner
        self._resources = resources
        self._fetching = asyncio.Semaphore(16)
        self._planning = ThreadPoolExecutor(2)

    async def fetch(self, spec: ModelSpec, report: Report) -> ModelFiles:
        async with self._fetching:
            return await asyncio.wrap_future(in_daemon_thread(lambda: self._store.fetch(spec, report)))

    async def plan(self, spec: ModelSpec, files: ModelFiles, loaded: Sequence[Plan], unloading: Sequence[Plan]) -> Plan:
        planning = self._planning.submit(self._planner.plan, spec, files, loaded=loaded, unloading=unloading)
        return await asyncio.wrap_future(planning)

    async def start(self, spec: ModelSpec, plan: Plan, report: Report) -> RunningModel:
        """Loads by `plan`, or by the first smaller one that works."""
        info = await asyncio.wrap_future(self._planning.submit(self._planner.describe, plan.options.files))
        attempt = plan
        while True:
            load = wire.Load(
                attempt.options,
                spec.speculation != "off",
                self._resources,
                attempt.checkpoints,
                attempt.projector,
                attempt.draft,
                attempt.undo_on_device,
                always_drafts=spec.speculation == "always",
            )
            try:
                worker = await WorkerProcess.start(spec.name, load, lambda fraction: report("loading", fraction))
                break
            except (DoesNotFit, RanOutOfMemory) as error:
                smaller = await asyncio.wrap_future(self._planning.submit(self._planner.smaller, spec, attempt))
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
