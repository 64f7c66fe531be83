"""How a model is to be loaded, with every `auto` resolved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from llamaserve.core.events import Notice
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.info import ModelKind
from llamaserve.core.model.spec import LOAD_KEYS, KvType, ModelSpec, Pooling, Rope
from llamaserve.core.model.timing import Timing

CONTEXT_STEP = 256  # the engine rounds a context up to this
BATCH = 512  # the most tokens in a step, unless a plan says otherwise
ALL_LAYERS = 999  # a `gpu_layers` that is more than any model has
CHECKPOINTS = 4  # for each slot, when memory allows
MOST_PROMPT_CACHE = 2 * 2**30  # bytes of RAM for each model, unless the settings say otherwise
_PROJECTOR_COMPUTE = 2**29  # an allowance chosen by hand, since the bindings have no dry load of a projector

# Where the weights go when they don't all fit on the card. `registry.planning.placements` explains them.
Placement = Literal["plain", "pinned experts", "expert cache", "attention on the GPU"]


def padded(context: int) -> int:
    """Returns the context rounded up as the engine rounds it."""
    return -(-context // CONTEXT_STEP) * CONTEXT_STEP


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What the engine is told when it loads a model and makes its context."""

    files: ModelFiles
    context: int
    kind: ModelKind = "chat"
    parallel: int = 4
    kv_cache: KvType = "f16"
    rope: Rope = field(default_factory=Rope)  # only what differs from the file
    gpu_layers: int = 0  # counted from the back, starting with the output layer
    split: tuple[int, ...] = ()  # how many of them each device takes; empty leaves it to the engine
    cpu_experts: int = 0  # this many blocks, from the front, keep their experts on the CPU
    pin_experts: bool = False  # they are read into memory that the GPU copies from directly, and are not mapped
    expert_cache: int = 0  # bytes on the devices for the most used of them
    cpu_feed_forward: int = 0  # this many blocks, from the front, keep their dense feed-forward weights on the CPU
    rpc: tuple[str, ...] = ()
    batch: int = BATCH
    repack: bool = True  # whether the CPU may get a copy of its weights, repacked or not, which can't be paged in
    kernels: Path | None = None  # the library with our CPU kernels; None leaves everything to the engine's
    pooling: Pooling | None = None  # None is the file's own

    @classmethod
    def from_spec(cls, spec: ModelSpec, **chosen: Any) -> Self:
        """Copies each key that is marked AFFECTS_LOAD to the field of the same name, unless `chosen` has its value."""
        written = {each.name: getattr(spec, each.name) for each in fields(cls) if each.name in LOAD_KEYS}
        return cls(**written | chosen)

    @property
    def attention(self) -> str:
        """Whose attention runs on the CPU. Ours does not read a q4_0 cache."""
        return "llamaserve" if self.kernels and self.kv_cache != "q4_0" else "engine"

    def cache_key(self) -> str:
        """Returns the options as text, for a cache's key. It leaves out the files, which each cache identifies."""
        return repr({name: value for name, value in vars(self).items() if name != "files"})


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model takes in one memory: the RAM, or one device."""

    weights: int = 0
    kv: int = 0
    compute: int = 0
    checkpoints: int = 0
    draft: int = 0  # a draft model or an MTP head
    adapters: int = 0
    prompt_cache: int = 0  # conversations that have left the context

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.compute + self.checkpoints + self.draft + self.adapters + self.prompt_cache

    @property
    def taken_with_use(self) -> int:
        """The part of the total that requests fill, so that a loaded model may not hold it yet."""
        return self.checkpoints + self.prompt_cache


@dataclass(frozen=True)
class ProjectorPlan:
    """Where the vision projector goes. The first picture loads it, so no footprint counts it."""

    files: ModelFiles
    image_tokens: int | None = None
    device: str | None = None  # one that has space beside the model; None is the CPU

    @property
    def bytes(self) -> int:
        return self.files.size + _PROJECTOR_COMPUTE


@dataclass(frozen=True)
class DraftPlan:
    files: ModelFiles  # the model's own, for a head that is inside it
    is_head: bool
    device: str | None = None  # None is the CPU


@dataclass(frozen=True)
class Plan:
    """The options of a load, the memory that they will take, and where the projector and the drafter go."""

    options: LoadOptions
    host: Footprint = Footprint()
    devices: Mapping[str, Footprint] = field(default_factory=dict)  # those in use, by name
    budgets: Mapping[str, int] = field(default_factory=dict)  # what each device was allowed, in the order of `split`
    layers: int = 0  # of the whole model, with the output layer
    reduced: bool = False  # something was given up for lack of memory
    notices: tuple[Notice, ...] = ()
    in_ram: frozenset[str] = frozenset()  # devices whose memory is the RAM
    checkpoints: int = CHECKPOINTS
    paged: int = 0  # bytes of weights that don't fit in RAM, and are read from the file as they are needed
    projector: ProjectorPlan | None = None
    draft: DraftPlan | None = None
    undo_on_device: bool = False  # the state from before a draft stays on the GPU, which spares it the bus
    placement: Placement = "plain"
    timings: tuple[Timing, ...] = ()  # of each placement on this machine, if they have been timed

    @property
    def is_wholly_offloaded(self) -> bool:
        options = self.options
        return options.gpu_layers >= self.layers and not options.cpu_experts and not options.cpu_feed_forward

    @property
    def device_bytes(self) -> int:
        return sum(footprint.total for footprint in self.devices.values())

    @property
    def host_bytes(self) -> int:
        return self.host.total

    @property
    def ram_bytes(self) -> int:
        """All the bytes that the model holds in RAM at once."""
        return self.host_bytes + self.unified_bytes - self.paged

    @property
    def unified_bytes(self) -> int:
        """The bytes on devices whose memory is the RAM."""
        return sum(footprint.total for name, footprint in self.devices.items() if name in self.in_ram)

    def add_notices(self, *notices: Notice) -> Self:
        return replace(self, notices=self.notices + notices)
