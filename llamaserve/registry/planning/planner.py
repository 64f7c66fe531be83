"""Decides how to load a model: it gathers the facts from dry loads, and `planning` makes the choices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llamaserve.core.errors import BadModelFile, DoesNotFit, ModelUnavailable, WorkerDied
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.engine import gpu_backends
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.memory_profile import Device, DraftCosts, MeasuredPlan, MemoryProfile, auto_context
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec, Pooling, Rope
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning.companions import (
    draft_files,
    with_drafter,
    with_projector,
    with_prompt_cache,
    with_undo_state,
)
from llamaserve.registry.planning.fitting import ideal
from llamaserve.registry.planning.layout import MemoryLimits
from llamaserve.registry.planning.memo import DryLoadMemo
from llamaserve.registry.planning.plans import corrected, is_within, less_the_error, plan_within
from llamaserve.registry.planning.pooling import pooling_override
from llamaserve.registry.probe import CHILD_SECONDS, describe_build, find_devices, unused_gpu

_MOST_ATTEMPTS = 4


class Planner:
    """Every method blocks."""

    def __init__(self, cache_dir: Path, ram_cache: int | None = None) -> None:
        """`ram_cache` is the bytes of each model's prompt cache. None takes a share of the free RAM."""
        self._ram_cache = ram_cache
        self._profiles = DryLoadMemo(cache_dir / "dry-loads", MemoryProfile)
        self._measurements = DryLoadMemo(cache_dir / "dry-loads", MeasuredPlan)
        self._drafters = DryLoadMemo(cache_dir / "dry-loads", DraftCosts)

    def describe(self, files: ModelFiles, spec: ModelSpec | None = None) -> ModelInfo:
        """Returns what the file says of itself. With its entry, the kind and pooling are those it runs with."""
        parallel = LoadOptions.parallel
        return (self._profile_for(spec, files, parallel) if spec else self._profile(files, parallel)).info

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
        """The plan for the memory that is free now, or for one imagined card of `vram` bytes.

        `loaded` and `unloading` are the models in memory. What the second hold counts as free.
        `starting` are being loaded, and count as if they had taken nothing yet.
        """
        profile = self._profile_for(spec, files, spec.parallel)
        if vram is not None:
            estimated = partial(plan_within, spec, files, profile)
            return _imagine(spec, vram, self._ram_cache, partial(self._whole_plan, spec, files, profile, estimated))
        devices = []
        if spec.gpu_layers != 0:
            _check_not_held(spec.rpc, (*loaded, *unloading, *starting))
            devices = [hardware.as_left_by(device, loaded, unloading, starting) for device in find_devices(spec.rpc)]
        ram = hardware.ram_for_a_model(hardware.measure_ram(), loaded, unloading, starting)
        measured = partial(self._measured_plan, spec, files, profile)
        plan = _on(devices, ram, spec, partial(self._whole_plan, spec, files, profile, measured))
        return _noting(with_prompt_cache(plan, ram, self._ram_cache), *_missing_gpu(spec, devices))

    def smaller(self, spec: ModelSpec, failed: Plan) -> Plan | None:
        """A plan to try after one that would not load. None when no `auto` has anything left to give."""
        files, host = failed.options.files, replace(failed.host, prompt_cache=0)
        free_ram = hardware.ram_for_a_model(hardware.measure_ram())
        if failed.devices:
            used = {name: failed.devices[name].total if name in failed.devices else 0 for name in failed.budgets}
            budgets = {name: size * 3 // 4 for name, size in used.items()}
            room = MemoryLimits(free_ram, budgets, failed.in_ram, may_page=True)
        else:
            ram = (0 if failed.paged else host.weights) + (host.total - host.weights) // 2
            room = MemoryLimits(ram, dict.fromkeys(failed.budgets, 0), may_page=bool(failed.paged))
        profile = self._profile_for(spec, files, spec.parallel)
        try:
            plan = self._whole_plan(spec, files, profile, partial(self._measured_plan, spec, files, profile), room)
        except DoesNotFit:
            return None
        return with_prompt_cache(plan, free_ram, self._ram_cache)

    def _whole_plan(
        self,
        spec: ModelSpec,
        files: ModelFiles,
        profile: MemoryProfile,
        plan_for: Callable[[MemoryLimits], Plan],
        room: MemoryLimits,
    ) -> Plan:
        """The model first, and then what comes with it."""
        plan = plan_for(room)
        if draft := draft_files(spec, files, profile):
            plan = with_drafter(plan, spec, draft, self._measure_draft(spec, files, draft, profile), room, plan_for)
        return with_projector(with_undo_state(plan, spec, profile), spec)

    def _measure_draft(
        self, spec: ModelSpec, files: ModelFiles, draft: ModelFiles, profile: MemoryProfile
    ) -> DraftCosts:
        options = LoadOptions(
            files=files, context=ideal(spec, profile, MemoryLimits(None)).context, parallel=spec.parallel
        )

        def dry_load() -> Any:
            try:
                return run_in_child(
                    "llamaserve.llama.loading.draft_check:measure_draft", options, draft, timeout=CHILD_SECONDS
                )
            except WorkerDied as death:
                if type(death) is not WorkerDied:
                    raise
                return DraftCosts(problem=f"It is corrupt, or too new for this engine. {death.message}")

        return self._drafters.get(draft, f"drafts for {files.versions} {options.cache_key(files.path)}", dry_load)

    def _measured_plan(self, spec: ModelSpec, files: ModelFiles, profile: MemoryProfile, room: MemoryLimits) -> Plan:
        """A survey is made on the CPU with the file's own rope. Anything else gets a dry load of its own."""
        allowed = room
        for _ in range(_MOST_ATTEMPTS):
            estimate = plan_within(spec, files, profile, room)
            options = estimate.options
            is_long_encoder = options.kind != "chat" and options.context > auto_context(profile.info)
            if not options.gpu_layers and options.rope == Rope() and not is_long_encoder:
                return replace(estimate, budgets=allowed.devices)
            plan = corrected(estimate, self._measure(options), allowed)
            if is_within(plan, allowed):
                return plan
            room = less_the_error(allowed, estimate, plan)
        raise DoesNotFit(f"{spec.name} needs more working memory than there is. Lower `context` or `gpu_layers`.")

    def _profile_for(self, spec: ModelSpec, files: ModelFiles, parallel: int) -> MemoryProfile:
        profile = self._profile(files, parallel)
        pooling = pooling_override(spec, files, profile.info)
        return self._profile(files, parallel, pooling) if pooling else profile

    def _profile(self, files: ModelFiles, parallel: int, pooling: Pooling | None = None) -> MemoryProfile:
        def dry_load() -> Any:
            try:
                return run_in_child(
                    "llamaserve.llama.loading.dry_load:profile", files, parallel, pooling, timeout=CHILD_SECONDS
                )
            except WorkerDied as death:
                if type(death) is not WorkerDied:  # its cause is known
                    raise
                describe_build()  # raises if the engine dies without the file too
                fix = "Download it again, or choose another"
                raise BadModelFile(
                    f"{files.path} is corrupt, or too new for this engine. {fix}. {death.message}"
                ) from death

        return self._profiles.get(files, f"{parallel} {pooling}", dry_load)

    def _measure(self, options: LoadOptions) -> MeasuredPlan:
        return self._measurements.get(
            options.files,
            options.cache_key(options.files.path),
            lambda: run_in_child("llamaserve.llama.loading.dry_load:measure_plan", options, timeout=CHILD_SECONDS),
        )


def _on(devices: Sequence[Device], ram: int | None, spec: ModelSpec, plan_for: Callable[[MemoryLimits], Plan]) -> Plan:
    try:
        return plan_for(hardware.room_on(devices, spec.gpu_memory, ram))
    except DoesNotFit:
        if spec.gpu_layers == "auto" or not devices:
            raise
    # The margin is ours to keep only while the layers are ours to choose.
    return plan_for(hardware.room_on(devices, spec.gpu_memory, ram, margins=False))


def _imagine(spec: ModelSpec, vram: int, ram_cache: int | None, plan_for: Callable[[MemoryLimits], Plan]) -> Plan:
    # The card may be meant for another machine, so this one's RAM sets no limit.
    plan = _on([Device("GPU", "imagined", vram, vram)], None, spec, plan_for)
    ram = hardware.ram_for_a_model(hardware.measure_ram())
    if plan.host_bytes <= ram:
        return with_prompt_cache(plan, ram, ram_cache)
    message = f"This plan needs {format_size(plan.host_bytes)} of RAM, and this machine has {format_size(ram)} free."
    return _noting(plan, Notice("ram_short", message))


def _check_not_held(nodes: Sequence[str], others: Sequence[Plan]) -> None:
    for other in others:
        if held := next((node for node in nodes if other.options.gpu_layers and node in other.options.rpc), None):
            raise ModelUnavailable(
                f"The node {held} is held by another model, {other.options.files.path.name}, and a node serves one "
                "at a time. Unload that one with `llamaserve stop`, or start another node."
            )


def _missing_gpu(spec: ModelSpec, devices: Sequence[Device]) -> Iterator[Notice]:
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


def _noting(plan: Plan, *notices: Notice) -> Plan:
    return replace(plan, notices=plan.notices + notices)
