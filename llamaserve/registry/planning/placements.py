"""Other ways to place the weights of a model that is too large for its card, in the same room on that card.

The plain placement moves whole layers, or the experts of whole layers, to the CPU. Whether another is faster depends
on the card, the bus and the RAM, so one is used only after a timing on this machine has shown that.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import cast

from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.gpus import find_gpus
from llamaserve.core.model.memory_profile import Weights
from llamaserve.core.model.plan import LoadOptions, Placement, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.model.timing import Timing
from llamaserve.registry.planning.memo import DryLoadMemo

# These were chosen by hand.
_LEAST_GAIN = 1.1  # over the plain placement, since one short run is noisy
_LEAST_CACHED_SHARE = 1 / 16  # of all experts; a smaller cache would not hold those of one token


def alternatives(spec: ModelSpec, plan: Plan) -> tuple[Placement, ...]:
    """Returns the placements that could be faster than this plain plan, among those that the entry leaves open."""
    options = plan.options
    if options.kind != "chat" or len(plan.devices) != 1 or plan.unified_bytes or options.rpc or plan.paged:
        return ()
    if options.cpu_experts and spec.expert_cache != "off":
        return ("pinned experts", "expert cache") if spec.expert_cache == "auto" else ("pinned experts",)
    if not options.cpu_experts and options.gpu_layers < plan.layers and spec.gpu_layers == "auto":
        return ("attention on the GPU",)
    return ()


def options_for(placement: Placement, plain: LoadOptions, weights: Weights) -> Iterator[LoadOptions]:
    """Yields the options that have this placement and the plain plan's context, with ever less on the card."""
    if placement == "pinned experts":
        yield replace(plain, pin_experts=True)
    elif placement == "expert cache":
        freed = sum(weights.experts[plain.cpu_experts :])
        if freed >= _LEAST_CACHED_SHARE * sum(weights.experts):
            yield replace(plain, pin_experts=True, cpu_experts=weights.blocks_with_experts[-1], expert_cache=freed)
    elif placement == "attention on the GPU" and any(weights.feed_forward):
        layers = len(weights.layers)
        for blocks in range(1, layers):
            yield replace(plain, gpu_layers=layers, cpu_feed_forward=blocks)
        for gpu_layers in range(layers - 1, plain.gpu_layers, -1):
            yield replace(plain, gpu_layers=gpu_layers, cpu_feed_forward=layers - 1)


def fastest(timings: tuple[Timing, ...]) -> Placement:
    """Returns the placement to use. The first timing is the plain one's, which stays unless another clearly wins."""
    if not timings:
        return "plain"
    best = min(timings, key=lambda timing: timing.turn_seconds)
    return cast(Placement, best.name) if best.turn_seconds * _LEAST_GAIN < timings[0].turn_seconds else "plain"


class PlacementTimings:
    """Keeps the timings of each model's placements, until its file, the engine, the GPUs or its memory keys change."""

    def __init__(self, cache_dir: Path) -> None:
        self._memo = DryLoadMemo(cache_dir, tuple[Timing, ...])

    def find(self, spec: ModelSpec, files: ModelFiles) -> tuple[Timing, ...]:
        return self._memo.find(files, _question(spec)) or ()

    def keep(self, spec: ModelSpec, files: ModelFiles, timings: tuple[Timing, ...]) -> None:
        self._memo.get(files, _question(spec), lambda: timings)


def _question(spec: ModelSpec) -> str:
    keys = spec.devices, spec.gpu_memory, spec.gpu_layers, spec.expert_cache, spec.context, spec.kv_cache
    return f"placements on {[gpu.name for gpu in find_gpus()]} with {keys}"
