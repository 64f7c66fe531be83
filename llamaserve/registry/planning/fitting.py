"""Chooses every `auto` so that a model fits, giving up what costs the user least. A pure function."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from llamaserve.core.errors import DoesNotFit, ModelUnavailable
from llamaserve.core.model.memory_profile import MemoryProfile, auto_context
from llamaserve.core.model.plan import BATCH, CHECKPOINTS, CONTEXT_STEP
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.planning.layout import Layout, MemoryLimits, Placement, lay_out

ROOMY_CONTEXT = 16384
USABLE_CONTEXT = 8192  # the least that a device's memory can push it to
SHORT_CONTEXT = 4096  # below this, paging the weights is the smaller loss
LEAST_CONTEXT = 512
EXPERT_BATCH = 2048  # experts on the CPU cross the bus once for each batch of a prompt


def fit(spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Layout:
    if spec.kv_cache not in ("auto", *profile.contexts):
        raise ModelUnavailable(
            f"{spec.name} can't use `kv_cache: {spec.kv_cache}`: the size of its attention heads does not suit "
            "that type. Write `kv_cache: f16`."
        )
    layout = _best(spec, profile, room)
    if not layout.fits:
        raise DoesNotFit(_explain(layout, spec, profile, room))
    return layout


def ideal(spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Placement:
    """The placement if memory were endless."""
    layers = len(profile.weights.layers) if room.devices else 0
    return Placement(
        auto_context(profile.info) if spec.context == "auto" else spec.context,
        "f16" if spec.kv_cache == "auto" else spec.kv_cache,
        min(spec.gpu_layers, layers) if isinstance(spec.gpu_layers, int) else layers,
        drafts=spec.speculation != "off",
    )


def _best(spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Layout:
    """The best layout that fits, or else the smallest that leaves the user's values alone."""
    wanted = ideal(spec, profile, room)

    def within(placement: Placement, context: int) -> Layout:
        return _fit_devices(replace(placement, context=context), spec, profile, room)

    def longest(placement: Placement, least: int) -> Layout:
        least = min(least, placement.context) if spec.context == "auto" else placement.context
        return within(placement, _longest(least, placement.context, lambda context: within(placement, context).fits))

    layout = within(wanted, wanted.context)
    for placement, least_context in _ram_concessions(wanted, spec, room):
        if layout.ram_excess and not layout.device_excess:
            layout = longest(placement, least_context)
    return layout


def _ram_concessions(wanted: Placement, spec: ModelSpec, room: MemoryLimits) -> Iterator[tuple[Placement, int]]:
    """Placements that need ever less RAM, each with the shortest context that is worth having before the next."""
    yield wanted, ROOMY_CONTEXT
    yield replace(wanted, checkpoints=CHECKPOINTS // 2), USABLE_CONTEXT
    yield replace(wanted, checkpoints=1), SHORT_CONTEXT if room.may_page else LEAST_CONTEXT
    if room.may_page:
        context = min(wanted.context, SHORT_CONTEXT) if spec.context == "auto" else wanted.context
        yield replace(wanted, checkpoints=1, context=context, pages=True), LEAST_CONTEXT


def _fit_devices(wanted: Placement, spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Layout:
    def fits(placement: Placement) -> bool:
        return not lay_out(placement, profile, room).device_excess

    choices = list(_concessions(wanted, spec, profile, room))
    placement = next(filter(fits, choices), choices[-1])
    # What is left over goes back to the context.
    context = _longest(placement.context, wanted.context, lambda context: fits(replace(placement, context=context)))
    return lay_out(replace(placement, context=context), profile, room)


def _concessions(wanted: Placement, spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Iterator[Placement]:
    """Each placement gives up more than the one before, to need less of the devices."""
    yield (placement := wanted)
    if not wanted.gpu_layers:
        return
    if spec.context == "auto":
        yield (placement := replace(placement, context=min(placement.context, ROOMY_CONTEXT)))
    if spec.kv_cache == "auto" and "q8_0" in profile.contexts:
        yield (placement := replace(placement, kv_cache="q8_0"))
    if spec.gpu_layers == "auto":
        has_bus = profile.info.kind == "chat" and not spec.rpc and not room.in_ram
        blocks = [block for block, experts in enumerate(profile.weights.experts, 1) if experts]
        for batch, block in product((EXPERT_BATCH, BATCH) if has_bus else (BATCH,), blocks):
            yield (placement := replace(placement, cpu_experts=block, batch=batch))
    if spec.context == "auto":
        yield (placement := replace(placement, context=min(placement.context, USABLE_CONTEXT)))
    if spec.gpu_layers == "auto":
        yield from (replace(placement, gpu_layers=layers) for layers in range(placement.gpu_layers - 1, 0, -1))
        yield replace(wanted, gpu_layers=0)  # on the CPU, nothing else need be given up


def _longest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """The longest context that fits, or `least` if none does."""
    if least == most or fits(most):
        return most
    longer = range((least // CONTEXT_STEP + 1) * CONTEXT_STEP, most, CONTEXT_STEP)
    fitting = bisect_left(longer, True, key=lambda context: not fits(context))
    return longer[fitting - 1] if fitting else least


def _explain(layout: Layout, spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> str:
    if layout.device_excess:
        excess, free = layout.device_excess, sum(room.devices.values())
        place = f"the memory of {' and '.join(room.devices)}"
    else:
        excess, free, place = layout.ram_excess, room.ram or 0, "this machine's RAM"
    fixes = " or ".join(f"`{fix}`" for fix in _fixes(spec, profile, room))
    if fixes:
        advice = f"It would fit with {fixes}."
    elif _best(ModelSpec(name=spec.name), profile, room).fits:
        advice = "It would fit with `context`, `gpu_layers` and `kv_cache` all left to `auto`."
    else:
        advice = "Free some memory, or use a smaller model or quantization."
    return (
        f"{spec.name} does not fit in {place}: with a context of {layout.placement.context} it needs "
        f"{format_size(excess)} more than the {format_size(free)} that it may use. {advice}"
    )


def _fixes(spec: ModelSpec, profile: MemoryProfile, room: MemoryLimits) -> Iterator[str]:
    def fits(**changes: object) -> bool:
        return _best(spec.model_copy(update=changes), profile, room).fits

    wanted = ideal(spec, profile, room)
    if fits(context=CONTEXT_STEP):
        yield f"context: {_longest(CONTEXT_STEP, wanted.context, lambda context: fits(context=context))}"
    if spec.gpu_layers != "auto":
        fewer = next((layers for layers in reversed(range(wanted.gpu_layers)) if fits(gpu_layers=layers)), None)
        if fewer is not None:
            yield f"gpu_layers: {fewer}"
    if smaller := next((kv for kv in profile.contexts if fits(kv_cache=kv)), None):
        yield f"kv_cache: {smaller}"
