"""The steps from a catalog entry to a running worker. The pool decides when each is taken."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from llamaserve.core import wire
from llamaserve.core.errors import DoesNotFit, RanOutOfMemory
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.child import ChildLimiter
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.placements import alternatives
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool.carry_over import CarryOvers
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.registry.pool.worker_process import WorkerProcess

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 900  # chosen by hand; a minute has been reported for a part of the kernels


class Loader:
    def __init__(
        self,
        store: ModelStore,
        planner: Planner,
        resources: wire.Resources,
        children: ChildLimiter,
        carry_overs: CarryOvers,
    ) -> None:
        self._carry_overs = carry_overs
        self._store = store
        self._planner = planner
        self._resources = resources
        self._children = children

    async def check(self, loadable: Loadable) -> None:
        """Raises an error that names what is wrong with a model's files, before the engine is asked to read them."""
        await self._children.run("load", partial(self._store.check, loadable.spec, loadable.files))

    async def plan(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        loaded: Sequence[Plan],
        unloading: Sequence[Plan],
        starting: Sequence[Plan] = (),
    ) -> Plan:
        others = {"loaded": loaded, "unloading": unloading, "starting": starting}
        return await self._children.run("load", partial(self._planner.plan, spec, files, None, **others))

    async def can_have_context(self, loadable: Loadable, context: int, others: Sequence[Plan]) -> bool:
        """Returns whether an `auto` context can be this long, with no more weights paged and no layer off a GPU."""
        spec, files = loadable.spec, loadable.files
        if spec.context != "auto":
            return False
        try:
            return await self._fits_as_well(loadable, context, await self.plan(spec, files, (), others), others)
        except DoesNotFit:
            return False

    async def _fits_as_well(self, loadable: Loadable, context: int, usual: Plan, others: Sequence[Plan]) -> bool:
        """Returns whether this context pages no more weights than the `usual` plan, and keeps its layers on a GPU."""
        longer = await self.plan(loadable.spec.model_copy(update={"context": context}), loadable.files, (), others)
        new, old = longer.options, usual.options
        keeps_layers = new.gpu_layers >= old.gpu_layers and new.cpu_feed_forward <= old.cpu_feed_forward
        return keeps_layers and longer.paged <= usual.paged

    async def lengthen_context(self, loadable: Loadable, wanted: int, others: Sequence[Plan]) -> ModelSpec:
        """Returns the entry with the `wanted` context in place of `auto`, if that is longer and fits as well."""
        spec, files = loadable.spec, loadable.files
        if spec.context != "auto" or not wanted:
            return spec
        info = await self._children.run("load", partial(self._planner.describe, files))
        wanted = min(wanted, info.trained_context)
        with suppress(DoesNotFit):
            usual = await self.plan(spec, files, (), others)
            if usual.options.context < wanted and await self._fits_as_well(loadable, wanted, usual, others):
                return spec.model_copy(update={"context": wanted})
        return spec

    async def start(self, spec: ModelSpec, plan: Plan, report: Callable[[float], None]) -> RunningModel:
        """Starts a worker that loads by `plan`, or by the first smaller plan that does not run out of memory."""
        info = await self._children.run("load", partial(self._planner.describe, plan.options.files, spec))
        attempt = plan = await self._choose_placement(spec, plan)
        while True:
            try:
                worker = await self._start_worker(spec, attempt, report)
                break
            except (DoesNotFit, RanOutOfMemory) as error:
                smaller = await self._children.run("load", partial(self._planner.smaller, spec, attempt))
                if smaller is None:
                    raise
                log.warning(
                    "%s did not load with %s, so a smaller plan is tried: %s", spec.name, _summary(attempt), error
                )
                attempt = smaller.add_notices(_smaller_notice(plan, smaller))
        return RunningModel(worker, attempt, info, (*attempt.notices, *worker.loaded.notices))

    async def _choose_placement(self, spec: ModelSpec, plan: Plan) -> Plan:
        """Returns the fastest placement's plan, for a model that is too large for its card and was never timed."""
        if plan.timings or not alternatives(spec, plan):
            return plan
        plans = await self._children.run("load", partial(self._planner.placements, spec, plan))
        if len(plans) == 1:
            return plan
        log.info("%s is too large for the GPU, so %d placements of its weights are timed, once", spec.name, len(plans))
        timed = partial(self._planner.time_placements, spec, plans, self._resources.threads)
        chosen = await self._children.run("load", timed)
        for timing in chosen.timings:
            log.info("%s, %s%s", spec.name, timing, " (in use)" if timing.name == chosen.placement else "")
        return chosen

    async def _start_worker(self, spec: ModelSpec, plan: Plan, report: Callable[[float], None]) -> WorkerProcess:
        """Starts one worker. Unless the disk cache does that, it gets the prompt cache of the model's last worker."""
        resources = replace(self._resources, debug=log.isEnabledFor(logging.DEBUG))
        if await _may_compile_kernels(plan):
            log.info("For a card this new, the driver may be compiling kernels, once. That can take some minutes.")
            resources = replace(resources, warm_up_seconds=_COMPILE_SECONDS)
        if resources.disk_cache or plan.options.kind != "chat":
            return await WorkerProcess.start(spec.name, wire.Load(plan, spec.speculation, resources), report)
        carry_over, take_back = self._carry_overs.lend(plan.options.files.identity())
        load = wire.Load(plan, spec.speculation, replace(resources, carry_over=carry_over))
        try:
            worker = await WorkerProcess.start(spec.name, load, report)
        except BaseException:
            take_back()
            raise
        worker.on_exit(take_back)
        return worker


async def _may_compile_kernels(plan: Plan) -> bool:
    if not any(name.startswith("CUDA") for name in plan.devices):
        return False
    return any(gpu.compiles_on_first_use for gpu in await asyncio.to_thread(find_gpus))


def _smaller_notice(failed: Plan, smaller: Plan) -> Notice:
    message = f"The model did not load with {_summary(failed)}, so it runs with {_summary(smaller)}."
    return Notice("smaller_plan", f"{message} Close other programs that use the memory, then reload the model.")


def _summary(plan: Plan) -> str:
    options = plan.options
    return f"context {options.context}, kv_cache {options.kv_cache} and gpu_layers {options.gpu_layers}"
