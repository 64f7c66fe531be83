"""Adds to a model's plan what comes with the model: its drafter, projector and prompt cache, and our CPU kernels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llamaserve.core.errors import BadModelFile, DoesNotFit
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.kernels import workspace_bytes
from llamaserve.core.model.memory_profile import DraftCosts
from llamaserve.core.model.plan import MOST_PROMPT_CACHE, DraftPlan, Plan, ProjectorPlan
from llamaserve.core.units import format_size
from llamaserve.registry.planning.fitter import AMPLE_CONTEXT, Fitter

_CACHED_CONTEXTS = 32  # a small model's prompt cache need not hold more full contexts than this; chosen by hand


def draft_files(fitter: Fitter) -> ModelFiles | None:
    """Returns the files of the model's drafter, if it has one. They are its own for an MTP head inside it."""
    spec, files, profile = fitter.spec, fitter.files, fitter.profile
    if spec.speculation == "off" or spec.draft == "none" or profile.info.kind != "chat":
        return None
    has_own_head = 0 in profile.weights.layers[:-1]  # a profile counts no bytes for the head's block
    return files if has_own_head and (spec.draft == "auto" or not files.draft) else files.draft


def add_drafter(plain: Plan, fitter: Fitter, files: ModelFiles, costs: DraftCosts) -> Plan:
    """Plans again with the drafter's bytes set aside. A head that nobody asked for may cost only ample context."""

    def plan_beside_drafter(device: str | None) -> Plan:
        return replace(fitter, limits=fitter.limits.less(costs.bytes, device)).plan()

    spec = fitter.spec
    is_asked = spec.draft != "auto" or spec.speculation == "always"
    if costs.problem and spec.draft != "auto":
        raise BadModelFile(f"{files.path} can't be the `draft` of {spec.name}. {costs.problem}")
    if costs.problem:
        return plain
    device = next(reversed(list(plain.devices)), None)  # the last has the output layer, which a head shares
    try:
        plan = plan_beside_drafter(device)
        if device and device not in plan.devices:
            device = None
            plan = plan_beside_drafter(device)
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


def move_undo_state_to_gpu(plan: Plan, fitter: Fitter) -> Plan:
    """Moves the state that a recurrent model saves before a draft from RAM to the GPU, if one holds all layers."""
    costs = fitter.profile.contexts[plan.options.kv_cache]
    if fitter.spec.speculation == "off" or not costs.is_recurrent:
        return plan
    size = costs.checkpoints(plan.options.context)
    device = _gpu_with_space(plan, size)
    if not device or len(plan.devices) > 1 or plan.options.gpu_layers < plan.layers:
        return plan
    host = replace(plan.host, checkpoints=plan.host.checkpoints - size)
    return replace(
        plan, host=host, devices={device: replace(plan.devices[device], checkpoints=size)}, undo_on_device=True
    )


def add_projector(plain: Plan, fitter: Fitter, plan_again: Callable[[Fitter], Plan] = Fitter.plan) -> Plan:
    """Puts the projector on a GPU if that costs no more than ample context, or else on the CPU, which is far slower."""
    if not plain.options.files.projector:
        return plain
    projector = ProjectorPlan(plain.options.files.projector, fitter.spec.image_tokens)
    plan, gpus = plain, _local_gpus(plain)
    if gpus and not _gpu_with_space(plain, projector.bytes):
        with suppress(DoesNotFit):
            beside = plan_again(replace(fitter, limits=fitter.limits.less(projector.bytes, gpus[0])))
            if not _gives_up_more(beside, plain) and beside.draft == plain.draft:
                plan = replace(beside, budgets=plain.budgets)
    return replace(plan, projector=replace(projector, device=_gpu_with_space(plan, projector.bytes)))


def add_kernels(plan: Plan, library: Path | None) -> Plan:
    """Gives our kernels to a model that has layers on the CPU, with scratch memory for each context that is there."""
    if not library or plan.options.gpu_layers >= plan.layers:
        return plan
    contexts = 2 if plan.draft and not plan.draft.device else 1
    host = replace(plan.host, compute=plan.host.compute + contexts * workspace_bytes())
    return replace(plan, options=replace(plan.options, kernels=library), host=host)


def add_prompt_cache(plan: Plan, ram: int, wanted: int | None) -> Plan:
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
        plan = plan.add_notices(Notice("memory_short", message))
    return replace(plan, host=replace(plan.host, prompt_cache=size))


def _gpu_with_space(plan: Plan, size: int) -> str | None:
    """Returns the first local GPU of the plan that has `size` bytes of its budget left."""
    return next((name for name in _local_gpus(plan) if plan.devices[name].total + size <= plan.budgets[name]), None)


def _local_gpus(plan: Plan) -> list[str]:
    return [name for name in plan.devices if not name.startswith("RPC")]


def _gives_up_more(plan: Plan, plain: Plan) -> bool:
    """Returns whether `plan` is worse than `plain` in anything but context beyond the ample length."""
    same_but_context = replace(plan.options, context=plain.options.context, split=plain.options.split) == plain.options
    is_ample = plan.options.context >= min(plain.options.context, AMPLE_CONTEXT)
    return not (same_but_context and is_ample) or plan.paged > plain.paged or plan.checkpoints < plain.checkpoints
