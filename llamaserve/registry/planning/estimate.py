"""Estimates the bytes that one set of load options takes in RAM and on each device. Pure functions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from llamaserve.core.model.memory_profile import MemoryProfile, Weights
from llamaserve.core.model.plan import Footprint, LoadOptions, Plan
from llamaserve.registry.planning.hardware import MemoryLimits


def estimate_plan(
    options: LoadOptions, profile: MemoryProfile, limits: MemoryLimits, checkpoints: int, *, drafts: bool
) -> Plan:
    """Returns the plan for these options, with its layers split among the devices. It may exceed the limits."""
    costs, weights = profile.contexts[options.kv_cache], profile.weights
    layers = len(weights.layers)
    first = layers - options.gpu_layers  # the first layer that is on a device
    compute = costs.compute(options.context, options.batch)

    # These lists hold the bytes of each layer.
    kv = costs.kv(options.context, layers, options.batch)
    adapters = _adapter_bytes(options, layers)
    kept_on_cpu = _kept_on_cpu(options, weights)
    movable = [size - kept for size, kept in zip(weights.layers, kept_on_cpu, strict=True)]

    # A recurrent model also saves its state before each draft.
    saved_states = checkpoints + 1 if drafts and costs.is_recurrent else checkpoints
    host = Footprint(
        weights=weights.input + sum(kept_on_cpu) + sum(movable[:first]),
        kv=sum(kv[:first]),
        compute=compute,
        checkpoints=saved_states * profile.checkpoint_bytes(options),
        adapters=sum(adapters[:first]),
    )

    movable[-1] += weights.tied
    for layer in range(first, layers):  # the engine shares the expert cache among the devices as it does the layers
        movable[layer] += options.expert_cache // options.gpu_layers
    sizes = [sum(parts) for parts in zip(movable[first:], kv[first:], adapters[first:], strict=True)]
    split = _split_layers(sizes, [max(budget - compute, 0) for budget in limits.devices.values()])
    devices = {
        name: Footprint(sum(movable[start:end]), sum(kv[start:end]), compute, adapters=sum(adapters[start:end]))
        for name, (start, end) in zip(limits.devices, pairwise(accumulate(split, initial=first)), strict=True)
        if end > start
    }
    options = replace(options, split=split)
    plan = Plan(options, host, devices, limits.devices, layers, in_ram=limits.in_ram, checkpoints=checkpoints)
    # Only weights that are not repacked can stay in their file.
    return plan if options.repack else replace(plan, paged=min(limits.ram_excess(plan), host.weights))


def _kept_on_cpu(options: LoadOptions, weights: Weights) -> list[int]:
    """Returns the bytes of each layer that stay in RAM even if the layer is on a device."""
    kept = [0] * len(weights.layers)
    for part in weights.experts[: options.cpu_experts], weights.feed_forward[: options.cpu_feed_forward]:
        for block, size in enumerate(part):
            kept[block] += size
    return kept


def _adapter_bytes(options: LoadOptions, layers: int) -> list[int]:
    """Returns the adapters' bytes in each layer, as equal shares of the blocks. The engine puts each with its block."""
    blocks = layers - 1
    share, rest = divmod(sum(adapter.size for adapter in options.files.adapters), max(blocks, 1))
    return [share] * blocks + [rest]


def _split_layers(sizes: Sequence[int], capacities: Sequence[int]) -> tuple[int, ...]:
    """Returns how many consecutive layers each device takes, in proportion to its capacity if that overfills none."""
    if not capacities:
        return ()
    if total := sum(capacities):
        spans = list(pairwise(round(len(sizes) * share / total) for share in accumulate(capacities, initial=0)))
        if all(sum(sizes[start:end]) <= capacity for (start, end), capacity in zip(spans, capacities, strict=True)):
            return tuple(end - start for start, end in spans)
    # Otherwise the devices are filled from the last one, and the first takes what is left.
    counts, left = [], list(sizes)
    for capacity in reversed(capacities[1:]):
        counts.append(sum(used <= capacity for used in accumulate(reversed(left))))
        del left[len(left) - counts[-1] :]
    return len(left), *reversed(counts)
