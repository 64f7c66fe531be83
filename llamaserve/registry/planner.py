"""Decides how to load a model: it gathers the facts from dry loads, and `planning` makes the choices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamaserve.core.costs import Device, Rehearsal, Survey, auto_context
from llamaserve.core.errors import BadModelFile, DoesNotFit, ModelUnavailable, WorkerDied
from llamaserve.core.model_info import ModelInfo
from llamaserve.core.notice import Notice
from llamaserve.core.plan import LoadOptions, Plan
from llamaserve.core.spec import ModelSpec, Rope
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning import hardware, rope
from llamaserve.registry.planning.fitting import fit, ideal
from llamaserve.registry.planning.layout import Choice, Room
from llamaserve.registry.planning.memo import Memo

CHILD_SECONDS = 90
_REHEARSALS = 4


class Planner:
    """Every method blocks."""

    def __init__(self, cache_dir: Path) -> None:
        self._surveys = Memo(cache_dir / "dry-loads", Survey)
        self._rehearsals = Memo(cache_dir / "dry-loads", Rehearsal)

    def describe(self, path: Path) -> ModelInfo:
        return self._survey(path, LoadOptions.parallel).info

    def plan(
        self,
        spec: ModelSpec,
        path: Path,
        vram: int | None = None,
        *,
        loaded: Sequence[Plan] = (),
        unloading: Sequence[Plan] = (),
    ) -> Plan:
        """The plan for the memory that is free now, or for one imagined card of `vram` bytes.

        `loaded` and `unloading` are the models in memory. What the second hold counts as free.
        """
        survey = self._survey(path, spec.parallel)
        if vram is not None:
            return self._imagine(spec, path, survey, vram)
        devices = []
        if spec.gpu_layers != 0:
            _check_not_held(spec.rpc, (*loaded, *unloading))
            devices = [_freed(device, unloading) for device in find_devices(spec.rpc)]
        ram = hardware.ram_for_a_model() + sum(plan.host_bytes for plan in unloading)
        try:
            plan = self._rehearsed(spec, path, survey, hardware.room_on(devices, spec.gpu_memory, ram))
        except DoesNotFit:
            if spec.gpu_layers == "auto" or not devices:
                raise
            # The margin is ours to keep only while the layers are ours to choose.
            plan = self._rehearsed(spec, path, survey, hardware.room_on(devices, spec.gpu_memory, ram, margins=False))
        return _noting(plan, *_missing_gpu(spec, devices))

    def smaller(self, spec: ModelSpec, failed: Plan) -> Plan | None:
        """A plan to try after one that would not load. None when no `auto` has anything left to give."""
        path, host = failed.options.path, failed.host
        if failed.devices:
            used = {name: failed.devices[name].total if name in failed.devices else 0 for name in failed.budgets}
            room = Room(hardware.ram_for_a_model(), {name: size * 3 // 4 for name, size in used.items()})
        else:
            room = Room(host.weights + (host.kv + host.compute) // 2, dict.fromkeys(failed.budgets, 0))
        try:
            return self._rehearsed(spec, path, self._survey(path, spec.parallel), room)
        except DoesNotFit:
            return None

    def _imagine(self, spec: ModelSpec, path: Path, survey: Survey, vram: int) -> Plan:
        # The card may be meant for another machine, so this one's RAM sets no limit.
        card = Device("GPU", "imagined", vram, vram)
        room = hardware.room_on([card], spec.gpu_memory, ram=None, margins=spec.gpu_layers == "auto")
        plan = _plan_for(spec, path, survey, room)
        if plan.host_bytes <= (ram := hardware.ram_for_a_model()):
            return plan
        message = (
            f"This plan needs {format_size(plan.host_bytes)} of RAM, and this machine has {format_size(ram)} free."
        )
        return _noting(plan, Notice("ram_short", message))

    def _rehearsed(self, spec: ModelSpec, path: Path, survey: Survey, room: Room) -> Plan:
        """A survey is made on the CPU with the file's own rope. Anything else gets a dry load of its own."""
        allowed = room
        for _ in range(_REHEARSALS):
            estimate = _plan_for(spec, path, survey, room)
            options = estimate.options
            is_long_encoder = options.kind != "chat" and options.context > auto_context(survey.info)
            if not options.gpu_layers and options.rope == Rope() and not is_long_encoder:
                return replace(estimate, budgets=allowed.devices)
            plan = _corrected(estimate, self._rehearse(options), allowed)
            if _is_within(plan, allowed):
                return plan
            room = _less_the_error(allowed, estimate, plan)
        raise DoesNotFit(f"{spec.name} needs more working memory than there is. Lower `context` or `gpu_layers`.")

    def _survey(self, path: Path, parallel: int) -> Survey:
        return self._surveys.get(path, parallel, lambda: _dry_load("survey", path, path, parallel))

    def _rehearse(self, options: LoadOptions) -> Rehearsal:
        return self._rehearsals.get(options.path, options, lambda: _dry_load("rehearse", options.path, options))


def find_devices(nodes: Sequence[str] = ()) -> list[Device]:
    """The nodes' devices and this machine's GPUs, with the memory that is free now."""
    if not nodes and not hardware.gpu_backends():
        return []
    try:
        return list(run_in_child("llamaserve.llama.devices:list_devices", nodes, timeout=CHILD_SECONDS))
    except WorkerDied as death:
        names = ", ".join(nodes) or "this machine's GPUs"
        raise ModelUnavailable(f"The engine could not ask {names} for their memory. {death.message}") from None


def _check_not_held(nodes: Sequence[str], others: Sequence[Plan]) -> None:
    for other in others:
        if held := next((node for node in nodes if other.options.gpu_layers and node in other.options.rpc), None):
            raise ModelUnavailable(
                f"The node {held} is held by another model, {other.options.path.name}, and a node serves one at a "
                "time. Unload that one with `llamaserve stop`, or start another node."
            )


def _freed(device: Device, unloading: Sequence[Plan]) -> Device:
    held = sum(plan.devices[device.name].total for plan in unloading if device.name in plan.devices)
    return replace(device, free=min(device.free + held, device.total))


def _dry_load(function: str, path: Path, *arguments: object) -> Any:
    try:
        return run_in_child(f"llamaserve.llama.dry_load:{function}", *arguments, timeout=CHILD_SECONDS)
    except WorkerDied as death:
        if function == "rehearse":  # the file has passed its survey
            raise
        raise BadModelFile(f"{path} is corrupt, or too new for this engine. {death.message}") from None


def _plan_for(spec: ModelSpec, path: Path, survey: Survey, room: Room) -> Plan:
    layout, info = fit(spec, survey, room), survey.info
    choice, layers = layout.choice, len(survey.weights.layers)
    options = LoadOptions(
        path=path,
        kind=info.kind,
        context=choice.context,
        parallel=spec.parallel,
        kv_cache=choice.kv_cache,
        rope=rope.overrides(spec.rope, info, choice.context),
        gpu_layers=choice.gpu_layers,
        split=layout.split,
        cpu_experts=choice.cpu_experts,
        rpc=spec.rpc,
    )
    given_up = "; ".join(_given_up(choice, ideal(spec, survey, room)))
    notices = rope.rope_notices(spec, info, choice.context)
    if given_up:
        notices += (Notice("memory_short", f"To fit in memory, {spec.name} runs with {given_up}."),)
    return Plan(options, layout.host, layout.devices, room.devices, layers, bool(given_up), notices)


def _given_up(choice: Choice, wanted: Choice) -> Iterator[str]:
    if choice.context < wanted.context:
        yield f"a context of {choice.context} tokens, not {wanted.context}"
    if choice.kv_cache != wanted.kv_cache:
        yield f"a {choice.kv_cache} KV cache"
    if choice.cpu_experts:
        yield f"the experts of its first {choice.cpu_experts} layers on the CPU"
    if choice.gpu_layers < wanted.gpu_layers:
        yield f"{choice.gpu_layers} of its {wanted.gpu_layers} layers on the GPU"


def _corrected(plan: Plan, rehearsal: Rehearsal, room: Room) -> Plan:
    devices = {
        name: replace(footprint, compute=rehearsal.device_compute.get(name, footprint.compute))
        for name, footprint in plan.devices.items()
    }
    host = replace(plan.host, compute=rehearsal.host_compute)
    return _noting(replace(plan, host=host, devices=devices, budgets=room.devices), *rehearsal.notices)


def _is_within(plan: Plan, room: Room) -> bool:
    fits_ram = room.ram is None or plan.host_bytes <= room.ram
    return fits_ram and all(footprint.total <= room.devices[name] for name, footprint in plan.devices.items())


def _less_the_error(room: Room, estimate: Plan, real: Plan) -> Room:
    errors = {name: max(real.devices[name].total - guess.total, 0) for name, guess in estimate.devices.items()}
    return replace(
        room,
        ram=room.ram and max(room.ram - max(real.host_bytes - estimate.host_bytes, 0), 0),
        devices={name: max(budget - errors.get(name, 0), 0) for name, budget in room.devices.items()},
    )


def _missing_gpu(spec: ModelSpec, devices: Sequence[Device]) -> Iterator[Notice]:
    if devices or spec.gpu_layers == 0:
        return
    if notice := hardware.unusable_gpu(hardware.gpu_vendor(), hardware.gpu_backends()):
        yield notice
    elif spec.gpu_layers != "auto":
        lack = "found no GPU" if hardware.gpu_backends() else "was built without GPU support, and no GPU was found"
        message = f"`gpu_layers: {spec.gpu_layers}` has no effect: the engine {lack}. {spec.name} runs on the CPU."
        yield Notice("gpu_unused", message)


def _noting(plan: Plan, *notices: Notice) -> Plan:
    return replace(plan, notices=plan.notices + notices)
