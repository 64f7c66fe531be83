"""Where the bytes go for one choice of context, KV type and layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from llamaserve.core.model.memory_profile import MemoryProfile, Weights
from llamaserve.core.model.plan import BATCH, CHECKPOINTS, Footprint
from llamaserve.core.model.spec import KvType


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes that a plan may use."""

    ram: int | None  # None sets no limit
    devices: Mapping[str, int] = field(default_factory=dict)  # in the order that layers are dealt
    in_ram: frozenset[str] = frozenset()  # devices whose memory is the RAM
    may_page: bool = False  # whether weights that RAM has no room for may be left in their file


@dataclass(frozen=True)
class Placement:
    context: int
    kv_cache: KvType
    gpu_layers: int
    cpu_experts: int = 0
    batch: int = BATCH
    checkpoints: int = CHECKPOINTS
    pages: bool = False
    drafts: bool = False  # a recurrent model then saves its state before each


@dataclass(frozen=True)
class Layout:
    placement: Placement
    split: tuple[int, ...]
    devices: Mapping[str, Footprint]
    host: Footprint
    device_excess: int  # bytes past the room
    ram_excess: int
    paged: int

    @property
    def fits(self) -> bool:
        return not self.device_excess and not self.ram_excess


def lay_out(placement: Placement, profile: MemoryProfile, room: MemoryLimits) -> Layout:
    costs, weights = profile.contexts[placement.kv_cache], profile.weights
    first = len(weights.layers) - placement.gpu_layers
    kv = costs.kv(placement.context, len(weights.layers), placement.batch)
    compute = costs.compute(placement.context, placement.batch)
    checkpoint = costs.checkpoints(placement.context) if profile.info.kind == "chat" else 0
    left_behind = [size if block < placement.cpu_experts else 0 for block, size in enumerate(weights.experts)]
    moved = [size - experts for size, experts in zip(weights.layers, left_behind, strict=True)]
    host_weights = weights.input + sum(left_behind) + sum(moved[:first])
    states = placement.checkpoints + (placement.drafts and costs.is_recurrent)
    adapters = _adapter_bytes(weights)
    host = Footprint(host_weights, sum(kv[:first]), compute, checkpoint * states, adapters=sum(adapters[:first]))
    moved[-1] += weights.tied

    sizes = [sum(parts) for parts in zip(moved[first:], kv[first:], adapters[first:], strict=True)]
    split = _deal(sizes, [max(budget - compute, 0) for budget in room.devices.values()])
    devices = {
        name: Footprint(sum(moved[start:end]), sum(kv[start:end]), compute, adapters=sum(adapters[start:end]))
        for name, (start, end) in zip(room.devices, pairwise(accumulate(split, initial=first)), strict=True)
        if end > start
    }
    device_excess = sum(max(footprint.total - room.devices[name], 0) for name, footprint in devices.items())
    if room.ram is None:
        return Layout(placement, split, devices, host, device_excess, 0, 0)
    shared = sum(footprint.total for name, footprint in devices.items() if name in room.in_ram)
    if shared:  # what a GPU holds in RAM can't be paged, so the layers must move to the CPU first
        device_excess = max(device_excess, shared + host.kv + host.compute + checkpoint - room.ram)
    short = max(host.total + shared - room.ram, 0)
    paged = min(short, host.weights) if placement.pages else 0
    return Layout(placement, split, devices, host, device_excess, short - paged, paged)


def _adapter_bytes(weights: Weights) -> list[int]:
    """Returns the adapters' bytes in each layer, as equal shares of the blocks. The engine puts each with its block."""
    blocks = len(weights.layers) - 1
    share, rest = divmod(weights.adapters, max(blocks, 1))
    return [share] * blocks + [rest]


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
