"""What the parts of a model cost in memory, and the devices that could hold them."""

from collections.abc import Mapping
from dataclasses import dataclass

from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import padded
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


@dataclass(frozen=True)
class Cache:
    """A KV cache or a recurrent state. A model may have several."""

    layers: tuple[int, ...]
    cell_bytes: float  # in each of its layers
    most_cells: int | None = None  # a sliding window or a recurrent state stops growing


@dataclass(frozen=True)
class ContextCosts:
    caches: tuple[Cache, ...]
    compute_samples: tuple[tuple[int, int], tuple[int, int]]  # a small and a large context, each with its bytes

    def kv(self, context: int, layers: int) -> list[int]:
        """The bytes in each layer."""
        sizes = [0] * layers
        for cache in self.caches:
            cells = min(padded(context), cache.most_cells or padded(context))
            for layer in cache.layers:
                sizes[layer] += round(cells * cache.cell_bytes)
        return sizes

    def compute(self, context: int) -> int:
        (small, low), (large, high) = self.compute_samples
        return low + max(high - low, 0) * max(padded(context) - small, 0) // max(large - small, 1)


@dataclass(frozen=True)
class Survey:
    """All that one dry load tells about a file."""

    info: ModelInfo
    weights: Weights
    contexts: Mapping[KvType, ContextCosts]  # only the types that suit the model


@dataclass(frozen=True)
class MeasuredPlan:
    """What a dry load with a plan's own options tells."""

    device_compute: Mapping[str, int]
    host_compute: int
    notices: tuple[Notice, ...]
