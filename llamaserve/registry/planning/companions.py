"""Finds room beside a model for what comes with it: its drafter, projector and prompt cache. Pure functions."""

from collections.abc import Callable
from dataclasses import replace

from llamaserve.core.errors import BadModelFile, DoesNotFit
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import DraftCosts, MemoryProfile
from llamaserve.core.model.plan import MOST_PROMPT_CACHE, DraftPlan, Plan, ProjectorPlan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.planning.fitting import ROOMY_CONTEXT
from llamaserve.registry.planning.layout import MemoryLimits

_CACHED_CONTEXTS = 32  # a small model's prompt cache need not hold more full contexts than this


def draft_files(spec: ModelSpec, files: ModelFiles, profile: MemoryProfile) -> ModelFiles | None:
    if spec.speculation == "off" or spec.draft == "none" or profile.info.kind != "chat":
        return None
    has_own_head = 0 in profile.weights.layers[:-1]  # a survey leaves such a block on disk
    return files if has_own_head and (spec.draft == "auto" or not files.draft) else files.draft


def with_drafter(
    plain: Plan,
    spec: ModelSpec,
    files: ModelFiles,
    costs: DraftCosts,
    room: MemoryLimits,
    plan_for: Callable[[MemoryLimits], Plan],
) -> Plan:
    """A head that nobody asked for may take only memory that was spare, or context beyond a roomy one."""
    is_asked = spec.draft != "auto" or spec.speculation == "always"
    if costs.problem and spec.draft != "auto":
        raise BadModelFile(f"{files.path} can't be the `draft` of {spec.name}. {costs.problem}")
    if costs.problem:
        return plain
    device = next(reversed(list(plain.devices)), None)  # the last has the output layer, which a head shares
    try:
        plan = plan_for(_less(room, costs.bytes, device))
        if device and device not in plan.devices:
            plan, device = plan_for(_less(room, costs.bytes, None)), None
    except DoesNotFit as error:
        if is_asked:
            fix = f"Its drafter takes {format_size(costs.bytes)} of the memory; `draft: none` gives that back."
            raise DoesNotFit(f"{error.message} {fix}") from None
        return plain
    if not is_asked and _gives_up_more(plan, plain):
        return plain
    plan = replace(plan, budgets=plain.budgets, draft=DraftPlan(files, costs.is_head, device))
    if device:
        return replace(plan, devices={**plan.devices, device: replace(plan.devices[device], draft=costs.bytes)})
    return replace(plan, host=replace(plan.host, draft=costs.bytes))


def with_undo_state(plan: Plan, spec: ModelSpec, profile: MemoryProfile) -> Plan:
    """A recurrent model's state from before a draft is planned in RAM, and moves to a lone GPU that has room."""
    costs = profile.contexts[plan.options.kv_cache]
    size, device = costs.checkpoints(plan.options.context), next(iter(plan.devices), "")
    if spec.speculation == "off" or not costs.is_recurrent or _device_with_room(plan, size) != device:
        return plan
    if len(plan.devices) > 1 or plan.options.gpu_layers < plan.layers:
        return plan
    host = replace(plan.host, checkpoints=plan.host.checkpoints - size)
    return replace(
        plan, host=host, devices={device: replace(plan.devices[device], checkpoints=size)}, undo_on_device=True
    )


def with_projector(plan: Plan, spec: ModelSpec) -> Plan:
    if not (files := plan.options.files.projector):
        return plan
    projector = ProjectorPlan(files, spec.image_tokens)
    return replace(plan, projector=replace(projector, device=_device_with_room(plan, projector.bytes)))


def with_prompt_cache(plan: Plan, ram: int, wanted: int | None) -> Plan:
    """Gives the prompt cache `wanted` bytes, or a share, of the RAM that the plan leaves. It never costs context."""
    if plan.options.kind != "chat":
        return plan
    spare = ram - plan.ram_bytes
    if plan.projector and (plan.projector.device is None or plan.projector.device in plan.in_ram):
        spare -= plan.projector.bytes
    spare = max(spare, 0)
    if wanted is None:
        full_context = sum(each.kv + each.checkpoints for each in (plan.host, *plan.devices.values()))
        size = min(spare // 4, MOST_PROMPT_CACHE, _CACHED_CONTEXTS * full_context)
    else:
        size = min(spare, wanted)
    if wanted and size < wanted:
        message = (
            f"The prompt cache gets {format_size(size)}, not the {format_size(wanted)} of LLAMASERVE_RAM_CACHE, "
            "since no more RAM is free beside the model."
        )
        plan = replace(plan, notices=(*plan.notices, Notice("memory_short", message)))
    return replace(plan, host=replace(plan.host, prompt_cache=size))


def _device_with_room(plan: Plan, size: int) -> str | None:
    roomy = (name for name, used in plan.devices.items() if used.total + size <= plan.budgets[name])
    return next((name for name in roomy if not name.startswith("RPC")), None)


def _less(room: MemoryLimits, size: int, device: str | None) -> MemoryLimits:
    if device:
        room = replace(room, devices={**room.devices, device: max(0, room.devices[device] - size)})
    takes_ram = device is None or device in room.in_ram
    return replace(room, ram=max(0, room.ram - size)) if takes_ram and room.ram is not None else room


def _gives_up_more(plan: Plan, plain: Plan) -> bool:
    same_but_context = replace(plan.options, context=plain.options.context, split=plain.options.split) == plain.options
    is_roomy = plan.options.context >= min(plain.options.context, ROOMY_CONTEXT)
    return not (same_but_context and is_roomy) or plan.paged > plain.paged or plan.checkpoints < plain.checkpoints
