"""Where the bytes go for one choice of context, KV type and layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from llamaserve.core.model.costs import Survey
from llamaserve.core.model.plan import Footprint
from llamaserve.core.model.spec import KvType


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes that a plan may use."""

    ram: int | None  # None sets no limit
    devices: Mapping[str, int] = field(default_factory=dict)  # in the order that layers are dealt
    in_ram: frozenset[str] = frozenset()  # devices whose memory is the RAM


@dataclass(frozen=True)
class Placement:
    context: int
    kv_cache: KvType
    gpu_layers: int
    cpu_experts: int = 0


@dataclass(frozen=True)
class Layout:
    placement: Placement
    split: tuple[int, ...]
    devices: Mapping[str, Footprint]
    host: Footprint
    device_excess: int  # bytes past the room
    ram_excess: int

    @property
    def fits(self) -> bool:
        return not self.device_excess and not self.ram_excess


def lay_out(placement: Placement, survey: Survey, room: MemoryLimits) -> Layout:
    costs, weights = survey.contexts[placement.kv_cache], survey.weights
    first = len(weights.layers) - placement.gpu_layers
    kv, compute = costs.kv(placement.context, len(weights.layers)), costs.compute(placement.context)
    left_behind = [size if block < placement.cpu_experts else 0 for block, size in enumerate(weights.experts)]
    moved = [size - experts for size, experts in zip(weights.layers, left_behind, strict=True)]
    host = Footprint(weights.input + sum(left_behind) + sum(moved[:first]), sum(kv[:first]), compute)
    moved[-1] += weights.tied

    sizes = [size + cache for size, cache in zip(moved[first:], kv[first:], strict=True)]
    split = _deal(sizes, [max(budget - compute, 0) for budget in room.devices.values()])
    devices = {
        name: Footprint(sum(moved[start:end]), sum(kv[start:end]), compute)
        for name, (start, end) in zip(room.devices, pairwise(accumulate(split, initial=first)), strict=True)
        if end > start
    }
    in_ram = host.total + sum(footprint.total for name, footprint in devices.items() if name in room.in_ram)
    device_excess = sum(max(footprint.total - room.devices[name], 0) for name, footprint in devices.items())
    return Layout(placement, split, devices, host, device_excess, 0 if room.ram is None else max(in_ram - room.ram, 0))


def _deal(sizes: Sequence[int], capacities: Sequence[int]) -> tuple[int, ...]:
    """How many consecutive layers each device takes: in proportion to its room, or else as many as it holds."""
    if not capacities:
        return ()
    if total := sum(capacities):
        spans = list(pairwise(round(len(sizes) * share / total) for share in accumulate(capacities, initial=0)))
        if all(sum(sizes[start:end]) <= room for (start, end), room in zip(spans, capacities, strict=True)):
            return tuple(end - start for start, end in spans)
    counts, left = [], list(sizes)
    for room in reversed(capacities[1:]):
        counts.append(sum(used <= room for used in accumulate(reversed(left))))
        del left[len(left) - counts[-1] :]
    return len(left), *reversed(counts)
