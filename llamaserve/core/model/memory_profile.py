"""What the parts of a model cost in memory, and the devices that could hold them."""

from collections.abc import Mapping
from dataclasses import dataclass

from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import BATCH, LoadOptions, padded
from llamaserve.core.model.spec import KvType

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
FEED_FORWARD_TENSORS = r"\.ffn_(up|down|gate)\."


def auto_context(info: ModelInfo) -> int:
    """Returns the context that `auto` gives when memory allows. The two caps were chosen by hand."""
    # An encoder takes a whole input in one batch, and the memory for that grows with the square of its length.
    return min(info.trained_context, 32768 if info.kind == "chat" else 8192)


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    free: int
    total: int
    shares_ram: bool = False


@dataclass(frozen=True)
class Weights:
    input: int  # always on the CPU
    layers: tuple[int, ...]  # the blocks, then the output layer
    experts: tuple[int, ...]  # the part of each layer that is a mixture's experts
    tied: int = 0  # the input embedding, when the output layer is the same tensor: a device needs its own copy
    feed_forward: tuple[int, ...] = ()  # the part of each layer that is dense feed-forward weights

    @property
    def blocks_with_experts(self) -> list[int]:
        """The blocks that have experts, counted from 1."""
        return [block for block, size in enumerate(self.experts, 1) if size]


@dataclass(frozen=True)
class Cache:
    """A KV cache or a recurrent state. A model may have several."""

    layers: tuple[int, ...]
    cell_bytes: float  # in each of its layers
    most_cells: int | None = None  # a sliding window or a recurrent state stops growing

    @property
    def is_window(self) -> bool:
        """Whether it is a sliding window, which holds a batch beside each slot's window, or a recurrent state."""
        return (self.most_cells or 0) > BATCH


@dataclass(frozen=True)
class ContextCosts:
    """What a context of any length costs with one KV type. It was measured with a batch of `BATCH`."""

    caches: tuple[Cache, ...]
    compute_samples: tuple[tuple[int, int], tuple[int, int]]  # a small and a large context, each with its bytes

    def kv(self, context: int, layers: int, batch: int = BATCH) -> list[int]:
        """Returns the bytes of KV cache and recurrent state in each layer."""
        sizes = [0] * layers
        for cache in self.caches:
            most = cache.most_cells or padded(context)
            if cache.is_window:
                most += batch - BATCH
            for layer in cache.layers:
                sizes[layer] += round(min(padded(context), most) * cache.cell_bytes)
        return sizes

    def compute(self, context: int, batch: int = BATCH) -> int:
        """Returns the bytes of the compute buffers: a line through the two samples, scaled by the batch."""
        (small, low), (large, high) = self.compute_samples
        size = low + max(high - low, 0) * max(padded(context) - small, 0) // max(large - small, 1)
        return size * max(min(batch, padded(context)), BATCH) // BATCH

    @property
    def is_recurrent(self) -> bool:
        return any(cache.most_cells and not cache.is_window for cache in self.caches)

    def checkpoints(self, context: int) -> int:
        """Returns the bytes of one checkpoint for every slot. A checkpoint copies the caches that can't roll back."""
        total = 0
        for cache in self.caches:
            if cache.most_cells:
                cells = cache.most_cells - BATCH if cache.is_window else cache.most_cells
                total += round(min(cells, padded(context)) * cache.cell_bytes) * len(cache.layers)
        return total


@dataclass(frozen=True)
class MemoryProfile:
    """All that one dry load tells about a file."""

    info: ModelInfo
    weights: Weights
    contexts: Mapping[KvType, ContextCosts]  # only the types that suit the model

    def checkpoint_bytes(self, options: LoadOptions) -> int:
        """Returns the bytes of one checkpoint for every slot. Only chat models save checkpoints."""
        return self.contexts[options.kv_cache].checkpoints(options.context) if options.kind == "chat" else 0


@dataclass(frozen=True)
class DraftCosts:
    """What a dry load of a draft model or an MTP head tells."""

    is_head: bool = False
    bytes: int = 0
    problem: str = ""  # why it can't draft for the model


@dataclass(frozen=True)
class MeasuredPlan:
    """What a dry load with a plan's own options tells."""

    device_compute: Mapping[str, int]
    host_compute: int
    notices: tuple[Notice, ...]
