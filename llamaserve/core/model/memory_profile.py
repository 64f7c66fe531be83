"""What the parts of a model cost in memory, and the devices that could hold them."""

from collections.abc import Mapping
from dataclasses import dataclass

from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import BATCH, padded
from llamaserve.core.model.spec import KvType

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"


def auto_context(info: ModelInfo) -> int:
    # An encoder reads a whole input in one batch, and the memory for that grows with the square of its length.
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
    adapters: int = 0  # of the entry's LoRA adapters together


@dataclass(frozen=True)
class Cache:
    """A KV cache or a recurrent state. A model may have several."""

    layers: tuple[int, ...]
    cell_bytes: float  # in each of its layers
    most_cells: int | None = None  # a sliding window or a recurrent state stops growing

    @property
    def is_window(self) -> bool:
        """A window's cache has room for a batch beside each slot's window. A recurrent state has a cell a slot."""
        return (self.most_cells or 0) > BATCH


@dataclass(frozen=True)
class ContextCosts:
    """As measured with a batch of `BATCH`."""

    caches: tuple[Cache, ...]
    compute_samples: tuple[tuple[int, int], tuple[int, int]]  # a small and a large context, each with its bytes

    def kv(self, context: int, layers: int, batch: int = BATCH) -> list[int]:
        """The bytes in each layer."""
        sizes = [0] * layers
        for cache in self.caches:
            most = (cache.most_cells or padded(context)) + cache.is_window * (batch - BATCH)
            for layer in cache.layers:
                sizes[layer] += round(min(padded(context), most) * cache.cell_bytes)
        return sizes

    def compute(self, context: int, batch: int = BATCH) -> int:
        (small, low), (large, high) = self.compute_samples
        size = low + max(high - low, 0) * max(padded(context) - small, 0) // max(large - small, 1)
        return size * max(min(batch, padded(context)), BATCH) // BATCH

    @property
    def is_recurrent(self) -> bool:
        return any(cache.most_cells and not cache.is_window for cache in self.caches)

    def checkpoints(self, context: int) -> int:
        """The bytes of one checkpoint for every slot. It copies the caches that can't go back."""
        return sum(
            round(min(cache.most_cells - cache.is_window * BATCH, padded(context)) * cache.cell_bytes)
            * len(cache.layers)
            for cache in self.caches
            if cache.most_cells
        )


@dataclass(frozen=True)
class MemoryProfile:
    """All that one dry load tells about a file."""

    info: ModelInfo
    weights: Weights
    contexts: Mapping[KvType, ContextCosts]  # only the types that suit the model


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
