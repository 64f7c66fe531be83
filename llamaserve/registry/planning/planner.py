"""Plans a load: it asks dry loads what the model needs and the machine what is free, and gives both to a `Fitter`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamaserve.core.errors import BadModelFile, DoesNotFit, ModelUnavailable, WorkerDied
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.memory_profile import Device, DraftCosts, MeasuredPlan, MemoryProfile
from llamaserve.core.model.ollama_blobs import ollama_format_error
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec, Pooling
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning import extras, hardware, placements
from llamaserve.registry.planning.assembler import PlanAssembler
from llamaserve.registry.planning.fitter import Fitter
from llamaserve.registry.planning.hardware import MemoryLimits
from llamaserve.registry.planning.memo import DryLoadMemo
from llamaserve.registry.planning.placements import PlacementTimings
from llamaserve.registry.planning.pooling import pooling_override
from llamaserve.registry.probe import CHILD_SECONDS, describe_build, find_devices, unused_gpu
from llamaserve.registry.timing import time_load


class Planner:
    """Describes model files and plans their loads. Any method may wait for a child process, so call it on a thread."""

    def __init__(self, cache_dir: Path, ram_cache: int | None = None) -> None:
        self._ram_cache = ram_cache  # bytes of each model's prompt cache; None takes a share of the free RAM
        self._profiles = DryLoadMemo(cache_dir, MemoryProfile)
        self._measurements = DryLoadMemo(cache_dir, MeasuredPlan)
        self._drafters = DryLoadMemo(cache_dir, DraftCosts)
        self._assembler = PlanAssembler(self._measure_drafter)
        self._timings = PlacementTimings(cache_dir)

    def describe(self, files: ModelFiles, spec: ModelSpec | None = None) -> ModelInfo:
        """Returns what the file says of itself. With its entry, the kind and pooling are those it runs with."""
        parallel = LoadOptions.parallel
        return (self._profile_entry(spec, files, parallel) if spec else self._profile_file(files, parallel)).info

    def plan(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        vram: int | None = None,
        *,
        loaded: Sequence[Plan] = (),
        unloading: Sequence[Plan] = (),
        starting: Sequence[Plan] = (),
    ) -> Plan:
        """Returns the plan for the memory that is free now, or for one imagined card of `vram` bytes.

        `loaded` and `unloading` are the models in memory, and what `unloading` hold counts as free.
        `starting` are being loaded, and count as if they had taken nothing yet.
        """
        profile = self._profile_entry(spec, files, spec.parallel)
        if vram is not None:
            return self._plan_for_imagined_card(Fitter(spec, files, profile, MemoryLimits(None)), vram)
        devices = []
        if spec.gpu_layers != 0:
            _check_nodes_are_free(spec.rpc, (*loaded, *unloading, *starting))
            devices = [
                hardware.adjust_free_memory(device, loaded, unloading, starting) for device in find_devices(spec.rpc)
            ]
            devices = hardware.keep_to_named(devices, spec)
        ram = hardware.ram_for_a_model(hardware.measure_ram(), loaded, unloading, starting)
        timings = self._timings.find(spec, files) if devices else ()
        fitter = Fitter(spec, files, profile, MemoryLimits(ram), self._measure_plan, placements.fastest(timings))
        plan = replace(self._assembler.plan_on_devices(fitter, devices), timings=timings)
        return extras.add_prompt_cache(plan, ram, self._ram_cache).add_notices(*_unused_gpu_notices(spec, devices))

    def placements(self, spec: ModelSpec, plain: Plan) -> list[Plan]:
        """Returns a plain plan, and then a plan for each other placement that fits in the same room."""
        files, ram = plain.options.files, hardware.ram_for_a_model(hardware.measure_ram())
        limits = MemoryLimits(ram, plain.budgets, plain.in_ram, may_page=True)
        fitter = Fitter(spec, files, self._profile_entry(spec, files, spec.parallel), limits, self._measure_plan)
        plans = [plain]
        for placement in placements.alternatives(spec, plain):
            with suppress(ModelUnavailable):  # the engine may refuse a placement for this model
                plan = self._assembler.plan_with_extras(replace(fitter, placement=placement))
                if plan.placement == placement:
                    plans.append(extras.add_prompt_cache(plan, ram, self._ram_cache))
        return plans

    def time_placements(self, spec: ModelSpec, plans: Sequence[Plan], threads: int | None = None) -> Plan:
        """Loads and times each of `placements`' plans, and returns the one to use. Later plans follow that choice."""
        plain = time_load("plain", plans[0].options, threads)
        if plain.error:  # the fault is not in the placement, and the real load will name it
            return plans[0]
        timings = plain, *(time_load(plan.placement, plan.options, threads) for plan in plans[1:])
        self._timings.keep(spec, plans[0].options.files, timings)
        return next(replace(plan, timings=timings) for plan in plans if plan.placement == placements.fastest(timings))

    def smaller(self, spec: ModelSpec, failed: Plan) -> Plan | None:
        """Returns a plan to try after one that would not load, or None if no `auto` has anything left to give."""
        files, host = failed.options.files, replace(failed.host, prompt_cache=0)
        free_ram = hardware.ram_for_a_model(hardware.measure_ram())
        budgets = dict.fromkeys(failed.budgets, 0)
        # By hand: three quarters of each device's bytes, or on the CPU half of all but the weights.
        if failed.devices:
            budgets |= {name: used.total * 3 // 4 for name, used in failed.devices.items()}
            limits = MemoryLimits(free_ram, budgets, failed.in_ram, may_page=True)
        else:
            ram = (0 if failed.paged else host.weights) + (host.total - host.weights) // 2
            limits = MemoryLimits(ram, budgets, may_page=bool(failed.paged))
        profile = self._profile_entry(spec, files, spec.parallel)
        try:
            plan = self._assembler.plan_with_extras(Fitter(spec, files, profile, limits, self._measure_plan))
        except DoesNotFit:
            return None
        return extras.add_prompt_cache(plan, free_ram, self._ram_cache)

    def _plan_for_imagined_card(self, fitter: Fitter, vram: int) -> Plan:
        """Plans with no limit on RAM, since the card may be meant for another machine, and warns if RAM is short."""
        plan = self._assembler.plan_on_devices(fitter, [Device("GPU", "imagined", vram, vram)])
        ram = hardware.ram_for_a_model(hardware.measure_ram())
        if plan.host_bytes <= ram:
            return extras.add_prompt_cache(plan, ram, self._ram_cache)
        message = (
            f"This plan needs {format_size(plan.host_bytes)} of RAM, and this machine has {format_size(ram)} free."
        )
        return plan.add_notices(Notice("ram_short", message))

    def _profile_entry(self, spec: ModelSpec, files: ModelFiles, parallel: int) -> MemoryProfile:
        """Returns the file's profile, measured again as an embedding model's if the entry runs it as one."""
        profile = self._profile_file(files, parallel)
        pooling = pooling_override(spec, files, profile.info)
        return self._profile_file(files, parallel, pooling) if pooling else profile

    def _profile_file(self, files: ModelFiles, parallel: int, pooling: Pooling | None = None) -> MemoryProfile:
        try:
            key = f"profile {parallel} {pooling}"
            return self._profiles.get(files, key, lambda: _dry_load("dry_load:profile", files, parallel, pooling))
        except WorkerDied as death:
            if death.has_known_cause:
                raise
            describe_build()  # raises if the engine dies without the file too
            fix = "Download it again, or choose another"
            raise ollama_format_error(files.path, death.message) or BadModelFile(
                f"{files.path} is corrupt, or too new for this engine. {fix}. {death.message}"
            ) from death

    def _measure_plan(self, options: LoadOptions) -> MeasuredPlan:
        key = f"plan {options.cache_key()}"
        return self._measurements.get(options.files, key, lambda: _dry_load("dry_load:measure_plan", options))

    def _measure_drafter(self, fitter: Fitter, draft: ModelFiles) -> DraftCosts:
        options = LoadOptions(files=fitter.files, context=fitter.ideal_options().context, parallel=fitter.spec.parallel)

        def measure() -> Any:
            try:
                return _dry_load("draft_check:measure_draft", options, draft)
            except WorkerDied as death:
                if death.has_known_cause:
                    raise
                return DraftCosts(problem=f"It is corrupt, or too new for this engine. {death.message}")

        return self._drafters.get(draft, f"drafter for {fitter.files.identity()} {options.cache_key()}", measure)


def _dry_load(function: str, *arguments: object) -> Any:
    return run_in_child(f"llamaserve.llama.loading.{function}", *arguments, timeout=CHILD_SECONDS)


def _check_nodes_are_free(nodes: Sequence[str], others: Sequence[Plan]) -> None:
    for other in others:
        held = [node for node in nodes if node in other.options.rpc]
        if held and other.options.gpu_layers:
            raise ModelUnavailable(
                f"The node {held[0]} is held by another model, {other.options.files.path.name}, and a node serves one "
                "at a time. Unload that one with `llamaserve stop`, or start another node."
            )


def _unused_gpu_notices(spec: ModelSpec, devices: Sequence[Device]) -> Iterator[Notice]:
    """Yields a notice if the engine sees no device, although the machine has a GPU or the entry asks for one."""
    if devices or spec.gpu_layers == 0:
        return
    # Nearly every laptop has Intel's graphics, which gain too little to be worth a warning on each reply.
    gpus = [gpu for gpu in find_gpus() if gpu.vendor != "Intel" or spec.gpu_layers != "auto"]
    if notice := unused_gpu(gpus, devices, gpu_backends()):
        yield notice
    elif spec.gpu_layers != "auto":
        lack = "found no GPU" if gpu_backends() else "was built without GPU support, and no GPU was found"
        message = f"`gpu_layers: {spec.gpu_layers}` has no effect: the engine {lack}. {spec.name} runs on the CPU."
        yield Notice("gpu_unused", message)
