"""The steps from a catalog entry to a running worker. The pool decides when each is taken."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from llamaserve.core import wire
from llamaserve.core.errors import DoesNotFit, WorkerDied
from llamaserve.core.events import Notice
from llamaserve.core.model.card import ModelState
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.pooled_model import FileVersion, RunningModel
from llamaserve.registry.pool.worker_process import WorkerProcess
from llamaserve.registry.threads import Threads

log = logging.getLogger(__name__)
Report = Callable[[ModelState, float], None]


class Loader:
    def __init__(self, store: ModelStore, planner: Planner, load_message: Callable[..., wire.Load]) -> None:
        """`load_message` is `wire.Load` with the server's own settings filled in."""
        self._store = store
        self._planner = planner
        self._load_message = load_message
        self._fetching = Threads(16)
        self._planning = Threads(2)

    async def fetch(self, spec: ModelSpec, report: Report) -> Path:
        return await self._fetching.run(self._store.fetch, spec, report)

    async def plan(self, spec: ModelSpec, path: Path, loaded: Sequence[Plan], unloading: Sequence[Plan]) -> Plan:
        return await self._planning.run(self._planner.plan, spec, path, loaded=loaded, unloading=unloading)

    async def start(self, spec: ModelSpec, plan: Plan, report: Report) -> RunningModel:
        """Loads by `plan`, or by the first smaller one that works."""
        file = FileVersion.of(plan.options.path)
        info = await self._planning.run(self._planner.describe, file.path)
        attempt = plan
        while True:
            message = self._load_message(options=attempt.options, speculation=spec.speculation == "auto")
            try:
                worker = await WorkerProcess.start(spec.name, message, lambda fraction: report("loading", fraction))
                break
            except (DoesNotFit, WorkerDied) as error:
                smaller = await self._planning.run(self._planner.smaller, spec, attempt)
                if smaller is None:
                    raise
                log.warning(
                    "%s did not load with %s, so a smaller plan is tried: %s", spec.name, _summary(attempt), error
                )
                attempt = replace(smaller, notices=(*smaller.notices, _smaller_notice(plan, smaller)))
        return RunningModel(worker, attempt, info, file, (*attempt.notices, *worker.loaded.notices))


def _smaller_notice(failed: Plan, smaller: Plan) -> Notice:
    message = f"The model did not load with {_summary(failed)}, so it runs with {_summary(smaller)}."
    return Notice("smaller_plan", f"{message} Close other programs that use the memory, then reload the model.")


def _summary(plan: Plan) -> str:
    options = plan.options
    return f"context {options.context}, kv_cache {options.kv_cache} and gpu_layers {options.gpu_layers}"
