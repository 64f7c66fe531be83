"""From a model's survey, its settings and the room that there is, to a plan. Pure functions."""

from collections.abc import Iterator
from dataclasses import replace

from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import MeasuredPlan, MemoryProfile
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.planning import rope
from llamaserve.registry.planning.fitting import fit, ideal
from llamaserve.registry.planning.layout import Layout, MemoryLimits, Placement
from llamaserve.registry.planning.pooling import check_pooling


def plan_within(spec: ModelSpec, files: ModelFiles, profile: MemoryProfile, room: MemoryLimits) -> Plan:
    check_pooling(spec, profile.info)
    profile = replace(profile, weights=replace(profile.weights, adapters=sum(each.size for each in files.adapters)))
    layout, info = fit(spec, profile, room), profile.info
    placement, layers = layout.placement, len(profile.weights.layers)
    options = LoadOptions(
        files=files,
        kind=info.kind,
        pooling=info.pooling,
        context=placement.context,
        parallel=spec.parallel,
        kv_cache=placement.kv_cache,
        rope=rope.overrides(spec.rope, info, placement.context),
        gpu_layers=placement.gpu_layers,
        split=layout.split,
        cpu_experts=placement.cpu_experts,
        rpc=spec.rpc,
        batch=placement.batch,
        repack=not layout.paged,
    )
    given_up = "; ".join(_given_up(layout, ideal(spec, profile, room)))
    notices = rope.rope_notices(spec, info, placement.context)
    if given_up:
        notices += (Notice("memory_short", f"To fit in memory, {spec.name} runs with {given_up}."),)
    if layout.paged:
        message = (
            f"{spec.name} needs {format_size(layout.paged)} more RAM than is free, so weights are read from the disk "
            "as it runs, which can be very slow. Close other programs and reload it, or use a smaller model."
        )
        notices += (Notice("ram_short", message),)
    return Plan(
        options,
        layout.host,
        layout.devices,
        room.devices,
        layers,
        reduced=bool(given_up or layout.paged),
        notices=notices,
        in_ram=room.in_ram,
        checkpoints=placement.checkpoints,
        paged=layout.paged,
    )


def _given_up(layout: Layout, wanted: Placement) -> Iterator[str]:
    placement = layout.placement
    if placement.context < wanted.context:
        yield f"a context of {placement.context} tokens, not {wanted.context}"
    if placement.kv_cache != wanted.kv_cache:
        yield f"a {placement.kv_cache} KV cache"
    if placement.cpu_experts:
        yield f"the experts of its first {placement.cpu_experts} layers on the CPU"
    if placement.gpu_layers < wanted.gpu_layers:
        yield f"{placement.gpu_layers} of its {wanted.gpu_layers} layers on the GPU"
    if layout.host.checkpoints and placement.checkpoints < wanted.checkpoints:
        yield f"{placement.checkpoints} of its {wanted.checkpoints} checkpoints a conversation"


def corrected(plan: Plan, measured: MeasuredPlan, room: MemoryLimits) -> Plan:
    """The plan with the working memory that its own dry load found."""
    devices = {
        name: replace(footprint, compute=measured.device_compute.get(name, footprint.compute))
        for name, footprint in plan.devices.items()
    }
    host = replace(plan.host, compute=measured.host_compute)
    return replace(plan, host=host, devices=devices, budgets=room.devices, notices=plan.notices + measured.notices)


def is_within(plan: Plan, room: MemoryLimits) -> bool:
    fits_ram = room.ram is None or plan.ram_bytes <= room.ram
    return fits_ram and all(footprint.total <= room.devices[name] for name, footprint in plan.devices.items())


def less_the_error(room: MemoryLimits, estimate: Plan, real: Plan) -> MemoryLimits:
    """The room in which the next estimate leaves space for what this one missed."""
    errors = {name: max(real.devices[name].total - guess.total, 0) for name, guess in estimate.devices.items()}
    return replace(
        room,
        ram=room.ram and max(room.ram - max(real.ram_bytes - estimate.ram_bytes, 0), 0),
        devices={name: max(budget - errors.get(name, 0), 0) for name, budget in room.devices.items()},
    )
