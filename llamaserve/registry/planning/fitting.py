"""Chooses every `auto` so that a model fits, giving up what costs the user least. A pure function."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

from llamaserve.core.errors import DoesNotFit, ModelUnavailable
from llamaserve.core.model.costs import Survey, auto_context
from llamaserve.core.model.plan import CONTEXT_STEP
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.planning.layout import Layout, MemoryLimits, Placement, lay_out

ROOMY_CONTEXT = 16384
USABLE_CONTEXT = 8192  # the least that a device's memory can push it to
LEAST_CONTEXT = 512


def fit(spec: ModelSpec, survey: Survey, room: MemoryLimits) -> Layout:
    if spec.kv_cache not in ("auto", *survey.contexts):
        raise ModelUnavailable(
            f"{spec.name} can't use `kv_cache: {spec.kv_cache}`: the size of its attention heads does not suit "
            "that type. Write `kv_cache: f16`."
        )
    layout = _best(spec, survey, room)
    if not layout.fits:
        raise DoesNotFit(_explain(layout, spec, survey, room))
    return layout


def ideal(spec: ModelSpec, survey: Survey, room: MemoryLimits) -> Placement:
    """The placement if memory were endless."""
    layers = len(survey.weights.layers) if room.devices else 0
    return Placement(
        auto_context(survey.info) if spec.context == "auto" else spec.context,
        "f16" if spec.kv_cache == "auto" else spec.kv_cache,
        min(spec.gpu_layers, layers) if isinstance(spec.gpu_layers, int) else layers,
    )


def _best(spec: ModelSpec, survey: Survey, room: MemoryLimits) -> Layout:
    """The best layout that fits, or else the smallest that leaves the user's values alone."""
    wanted = ideal(spec, survey, room)

    def within(context: int) -> Layout:
        return _fit_devices(replace(wanted, context=context), spec, survey, room)

    layout = within(wanted.context)
    if layout.device_excess or not layout.ram_excess or spec.context != "auto":
        return layout
    return within(_longest(min(LEAST_CONTEXT, wanted.context), wanted.context, lambda context: within(context).fits))


def _fit_devices(wanted: Placement, spec: ModelSpec, survey: Survey, room: MemoryLimits) -> Layout:
    def fits(placement: Placement) -> bool:
        return not lay_out(placement, survey, room).device_excess

    choices = list(_concessions(wanted, spec, survey))
    placement = next(filter(fits, choices), choices[-1])
    # What is left over goes back to the context.
    context = _longest(placement.context, wanted.context, lambda context: fits(replace(placement, context=context)))
    return lay_out(replace(placement, context=context), survey, room)


def _concessions(wanted: Placement, spec: ModelSpec, survey: Survey) -> Iterator[Placement]:
    """Each placement needs less of the devices than the one before."""
    yield (placement := wanted)
    if not wanted.gpu_layers:
        return
    if spec.context == "auto":
        yield (placement := replace(placement, context=min(placement.context, ROOMY_CONTEXT)))
    if spec.kv_cache == "auto" and "q8_0" in survey.contexts:
        yield (placement := replace(placement, kv_cache="q8_0"))
    if spec.gpu_layers == "auto":
        for block, experts in enumerate(survey.weights.experts):
            if experts:
                yield (placement := replace(placement, cpu_experts=block + 1))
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


def _explain(layout: Layout, spec: ModelSpec, survey: Survey, room: MemoryLimits) -> str:
    if layout.device_excess:
        excess, free = layout.device_excess, sum(room.devices.values())
        place = f"the memory of {' and '.join(room.devices)}"
    else:
        excess, free, place = layout.ram_excess, room.ram or 0, "this machine's RAM"
    fixes = " or ".join(f"`{fix}`" for fix in _fixes(spec, survey, room))
    if fixes:
        advice = f"It would fit with {fixes}."
    elif _best(ModelSpec(name=spec.name), survey, room).fits:
        advice = "It would fit with `context`, `gpu_layers` and `kv_cache` all left to `auto`."
    else:
        advice = "Free some memory, or use a smaller model or quantization."
    return (
        f"{spec.name} does not fit in {place}: with a context of {layout.placement.context} it needs "
        f"{format_size(excess)} more than the {format_size(free)} that it may use. {advice}"
    )


def _fixes(spec: ModelSpec, survey: Survey, room: MemoryLimits) -> Iterator[str]:
    def fits(**changes: object) -> bool:
        return _best(spec.model_copy(update=changes), survey, room).fits

    wanted = ideal(spec, survey, room)
    if fits(context=CONTEXT_STEP):
        yield f"context: {_longest(CONTEXT_STEP, wanted.context, lambda context: fits(context=context))}"
    if spec.gpu_layers != "auto":
        fewer = next((layers for layers in reversed(range(wanted.gpu_layers)) if fits(gpu_layers=layers)), None)
        if fewer is not None:
            yield f"gpu_layers: {fewer}"
    if smaller := next((kv for kv in survey.contexts if fits(kv_cache=kv)), None):
        yield f"kv_cache: {smaller}"
