"""Chooses a value for every `auto` so that a model fits in memory, giving up what costs the user least."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from llamaserve.core.errors import DoesNotFit, ModelUnavailable
from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import MeasuredPlan, MemoryProfile, auto_context
from llamaserve.core.model.plan import BATCH, CHECKPOINTS, CONTEXT_STEP, LoadOptions, Placement, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.planning import placements, rope
from llamaserve.registry.planning.estimate import estimate_plan
from llamaserve.registry.planning.hardware import MemoryLimits
from llamaserve.registry.planning.pooling import check_pooling

# These were chosen by hand. docs/memory.md gives the order in which they apply.
AMPLE_CONTEXT = 16384  # context beyond this is the first thing to go
_USABLE_CONTEXT = 8192  # the least that a device's memory can push it to
_SHORT_CONTEXT = 4096  # below this, paging the weights is the smaller loss
_LEAST_CONTEXT = 512
_EXPERT_BATCH = 2048  # experts on the CPU cross the bus once for each prefill batch
_MOST_ATTEMPTS = 4


@dataclass(frozen=True)
class Fitter:
    """Fits one model within one set of limits. Without `measure`, which makes a dry load, it only estimates."""

    spec: ModelSpec
    files: ModelFiles
    profile: MemoryProfile
    limits: MemoryLimits
    measure: Callable[[LoadOptions], MeasuredPlan] | None = None
    placement: Placement = "plain"  # it is used if it applies to the plain plan, and fits

    def plan(self) -> Plan:
        """Returns the best plan that fits, or raises DoesNotFit with the settings that would."""
        check_pooling(self.spec, self.profile.info)
        if self.spec.kv_cache not in ("auto", *self.profile.contexts):
            raise ModelUnavailable(
                f"{self.spec.name} can't use `kv_cache: {self.spec.kv_cache}`: the size of its attention heads does "
                "not suit that type. Write `kv_cache: f16`."
            )
        limits = self.limits
        for _ in range(_MOST_ATTEMPTS):
            estimate = replace(self, limits=limits)._estimated_plan()
            estimate = replace(estimate, budgets=self.limits.devices)
            if not self.measure or self._profile_covers(estimate.options):
                return estimate
            measured = _apply_measurement(estimate, self.measure(estimate.options))
            if self._fits(measured):
                return measured
            limits = self.limits.less_underestimate(estimate, measured)
        raise DoesNotFit(f"{self.spec.name} needs more working memory than there is. Lower `context` or `gpu_layers`.")

    def ideal_options(self) -> LoadOptions:
        """Returns the options that the model would get if memory were endless."""
        spec, info = self.spec, self.profile.info
        layers = len(self.profile.weights.layers) if self.limits.devices else 0
        options = LoadOptions.from_spec(
            spec,
            files=self.files,
            kind=info.kind,
            pooling=info.pooling,
            context=auto_context(info) if spec.context == "auto" else spec.context,
            kv_cache="f16" if spec.kv_cache == "auto" else spec.kv_cache,
            gpu_layers=min(spec.gpu_layers, layers) if isinstance(spec.gpu_layers, int) else layers,
            expert_cache=0,
        )
        weights = self.profile.weights
        if not (isinstance(spec.expert_cache, int) and options.gpu_layers and any(weights.experts)):
            return options
        # The engine caches only the experts of blocks that keep them all on the CPU.
        cache, blocks = min(spec.expert_cache, sum(weights.experts)), weights.blocks_with_experts[-1]
        return replace(options, expert_cache=cache, cpu_experts=blocks, batch=self._expert_batches(options)[0])

    def _expert_batches(self, options: LoadOptions) -> tuple[int, ...]:
        """Returns the batch sizes for a model with experts on the CPU, the best first."""
        crosses_bus = options.kind == "chat" and not options.rpc and not self.limits.in_ram
        return (_EXPERT_BATCH, BATCH) if crosses_bus else (BATCH,)

    def _profile_covers(self, options: LoadOptions) -> bool:
        """Returns whether the profile holds the exact sizes. It was measured on the CPU, with default options."""
        if options.kind != "chat" and options.context > auto_context(self.profile.info):
            return False
        covered = "files", "kind", "pooling", "context", "kv_cache", "parallel", "split", "rpc", "repack"
        return options == LoadOptions(**{name: getattr(options, name) for name in covered})

    def _estimated_plan(self) -> Plan:
        """Returns the best estimate that fits, with its rope settings and the notices of what was given up."""
        spec, info, plan = self.spec, self.profile.info, self._search()
        if not self._fits(plan):
            raise DoesNotFit(self._explain_refusal(plan))
        plan = self._with_placement(plan)
        context = plan.options.context
        notices = [*rope.rope_notices(spec, info, context), *self._unused_cache_notices(plan)]
        given_up = "; ".join(_describe_losses(plan, self.ideal_options()))
        if given_up:
            notices.append(Notice("memory_short", f"To fit in memory, {spec.name} runs with {given_up}."))
        if plan.paged:
            message = (
                f"{spec.name} needs {format_size(plan.paged)} more RAM than is free, so weights are read from the disk "
                "as it runs, which can be very slow. Close other programs and reload it, or use a smaller model."
            )
            notices.append(Notice("ram_short", message))
        options = replace(plan.options, rope=rope.overrides(spec.rope, info, context), repack=not plan.paged)
        return replace(plan, options=options, reduced=bool(given_up or plan.paged), notices=tuple(notices))

    def _with_placement(self, plain: Plan) -> Plan:
        """Returns the estimate with the wanted placement, or the plain one if that does not apply or fit."""
        if self.placement not in placements.alternatives(self.spec, plain):
            return plain
        options = placements.options_for(self.placement, plain.options, self.profile.weights)
        fitting = filter(self._fits, (self._estimate(each, plain.checkpoints) for each in options))
        return next((replace(plan, placement=self.placement) for plan in fitting if not plan.paged), plain)

    def _unused_cache_notices(self, plan: Plan) -> Iterator[Notice]:
        if isinstance(self.spec.expert_cache, int) and not plan.options.expert_cache:
            cause = "has no layer on a GPU" if any(self.profile.weights.experts) else "is not a mixture of experts"
            yield Notice("expert_cache_unused", f"`expert_cache` has no effect, since {self.spec.name} {cause}.")

    def _estimate(self, options: LoadOptions, checkpoints: int) -> Plan:
        return estimate_plan(options, self.profile, self.limits, checkpoints, drafts=self.spec.speculation != "off")

    def _search(self) -> Plan:
        """Returns the best estimate that fits, or else the smallest that leaves the user's values alone."""
        plan = self._fit_devices(self.ideal_options(), CHECKPOINTS)
        for options, checkpoints, least_context in self._ram_fallbacks():
            if not self.limits.ram_excess(plan) or self._device_excess(plan):
                break
            plan = self._fit_ram(options, checkpoints, least_context)
        return plan

    def _ram_fallbacks(self) -> Iterator[tuple[LoadOptions, int, int]]:
        """Yields options and checkpoints that need ever less RAM, each with the least context worth having."""
        ideal = self.ideal_options()
        yield ideal, CHECKPOINTS, AMPLE_CONTEXT
        yield ideal, CHECKPOINTS // 2, _USABLE_CONTEXT
        yield ideal, 1, _SHORT_CONTEXT if self.limits.may_page else _LEAST_CONTEXT
        if self.limits.may_page:
            yield replace(self._cap_context(ideal, _SHORT_CONTEXT), repack=False), 1, _LEAST_CONTEXT

    def _fit_ram(self, options: LoadOptions, checkpoints: int, least_context: int) -> Plan:
        """Returns the estimate with the longest context that fits everywhere, or else with the least one."""

        def plan_at(context: int) -> Plan:
            return self._fit_devices(replace(options, context=context), checkpoints)

        least = self._cap_context(options, least_context).context
        return plan_at(_longest_context(least, options.context, lambda context: self._fits(plan_at(context))))

    def _fit_devices(self, wanted: LoadOptions, checkpoints: int) -> Plan:
        """Returns the estimate of the first fallback that fits the devices. What is left goes back to the context."""

        def plan_at(options: LoadOptions, context: int) -> Plan:
            return self._estimate(replace(options, context=context), checkpoints)

        def fits(options: LoadOptions, context: int) -> bool:
            return not self._device_excess(plan_at(options, context))

        fallbacks = list(self._device_fallbacks(wanted))
        chosen = next((options for options in fallbacks if fits(options, options.context)), fallbacks[-1])
        return plan_at(chosen, _longest_context(chosen.context, wanted.context, lambda context: fits(chosen, context)))

    def _device_fallbacks(self, wanted: LoadOptions) -> Iterator[LoadOptions]:
        """Yields `wanted`, and then options that need ever less device memory. Only `auto` values change."""
        yield wanted
        if not wanted.gpu_layers:
            return
        options = self._cap_context(wanted, AMPLE_CONTEXT)
        yield options
        if self.spec.kv_cache == "auto" and "q8_0" in self.profile.contexts:
            options = replace(options, kv_cache="q8_0")
            yield options
        if self.spec.gpu_layers == "auto":
            blocks = [block for block in self.profile.weights.blocks_with_experts if block >= wanted.cpu_experts]
            for batch, block in product(self._expert_batches(options), blocks):
                options = replace(options, cpu_experts=block, batch=batch)
                yield options
        options = self._cap_context(options, _USABLE_CONTEXT)
        yield options
        if self.spec.gpu_layers == "auto" and not wanted.expert_cache:  # a written cache serves only layers on a GPU
            yield from (replace(options, gpu_layers=layers) for layers in range(options.gpu_layers - 1, 0, -1))
            yield replace(wanted, gpu_layers=0)  # on the CPU, nothing else need be given up

    def _cap_context(self, options: LoadOptions, most: int) -> LoadOptions:
        """Returns the options with at most this context, unless the user wrote the context."""
        return replace(options, context=min(options.context, most)) if self.spec.context == "auto" else options

    def _fits(self, plan: Plan) -> bool:
        return not self._device_excess(plan) and not self.limits.ram_excess(plan)

    def _device_excess(self, plan: Plan) -> int:
        """Returns the bytes that must leave the devices for the plan to fit."""
        excess = sum(max(used.total - self.limits.devices[name], 0) for name, used in plan.devices.items())
        if not plan.unified_bytes or self.limits.ram is None:
            return excess
        # What a GPU holds in RAM can't be paged, so those layers must move to the CPU first.
        resident = plan.unified_bytes + plan.host.kv + plan.host.compute + self.profile.checkpoint_bytes(plan.options)
        return max(excess, resident - self.limits.ram)

    def _explain_refusal(self, plan: Plan) -> str:
        limits = self.limits
        excess, free = self._device_excess(plan), sum(limits.devices.values())
        place = f"the memory of {' and '.join(plan.devices or limits.devices)}"
        if not excess:
            excess, free, place = limits.ram_excess(plan), limits.ram or 0, "this machine's RAM"
        if fixes := " or ".join(f"`{fix}`" for fix in self._single_key_fixes()):
            advice = f"It would fit with {fixes}."
        elif self._would_fit(context="auto", gpu_layers="auto", kv_cache="auto"):
            advice = "It would fit with `context`, `gpu_layers` and `kv_cache` all left to `auto`."
        else:
            advice = "Free some memory, or use a smaller model or quantization."
        return (
            f"{self.spec.name} does not fit in {place}: with a context of {plan.options.context} it needs "
            f"{format_size(excess)} more than the {format_size(free)} that it may use. {advice}"
        )

    def _single_key_fixes(self) -> Iterator[str]:
        """Yields catalog lines, any one of which would make the model fit."""
        ideal, fits = self.ideal_options(), self._would_fit
        if fits(context=CONTEXT_STEP):
            yield f"context: {_longest_context(CONTEXT_STEP, ideal.context, lambda context: fits(context=context))}"
        if self.spec.gpu_layers != "auto":
            fewer = next((layers for layers in reversed(range(ideal.gpu_layers)) if fits(gpu_layers=layers)), None)
            if fewer is not None:
                yield f"gpu_layers: {fewer}"
        if ideal.expert_cache and fits(expert_cache="auto"):
            yield "expert_cache: auto"
        if smaller := next((kv for kv in self.profile.contexts if fits(kv_cache=kv)), None):
            yield f"kv_cache: {smaller}"

    def _would_fit(self, **keys: object) -> bool:
        return self._fits(replace(self, spec=self.spec.model_copy(update=keys))._search())


def _longest_context(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """Returns the longest context from `least` to `most` that fits, or `least` if none does."""
    if least == most or fits(most):
        return most
    longer = range((least // CONTEXT_STEP + 1) * CONTEXT_STEP, most, CONTEXT_STEP)
    fitting = bisect_left(longer, True, key=lambda context: not fits(context))
    return longer[fitting - 1] if fitting else least


def _describe_losses(plan: Plan, ideal: LoadOptions) -> Iterator[str]:
    options = plan.options
    if options.context < ideal.context:
        yield f"a context of {options.context} tokens, not {ideal.context}"
    if options.kv_cache != ideal.kv_cache:
        yield f"a {options.kv_cache} KV cache"
    if options.cpu_experts > ideal.cpu_experts:
        cache = f", with {format_size(options.expert_cache)} of them cached on the GPU" if options.expert_cache else ""
        yield f"the experts of its first {options.cpu_experts} layers on the CPU{cache}"
    if options.cpu_feed_forward:
        yield f"the feed-forward weights of its first {options.cpu_feed_forward} layers on the CPU"
    if options.gpu_layers < ideal.gpu_layers:
        yield f"{options.gpu_layers} of its {ideal.gpu_layers} layers on the GPU"
    if plan.host.checkpoints and plan.checkpoints < CHECKPOINTS:
        yield f"{plan.checkpoints} of its {CHECKPOINTS} checkpoints a conversation"


def _apply_measurement(plan: Plan, measured: MeasuredPlan) -> Plan:
    """Returns the plan with the compute buffers and the notices that its own dry load found."""
    devices = {
        name: replace(footprint, compute=measured.device_compute.get(name, footprint.compute))
        for name, footprint in plan.devices.items()
    }
    host = replace(plan.host, compute=measured.host_compute)
    return replace(plan, host=host, devices=devices).add_notices(*measured.notices)
