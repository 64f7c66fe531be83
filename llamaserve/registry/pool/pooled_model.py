"""One model in the pool, from its download to the exit of its worker."""

import asyncio
import logging
from dataclasses import dataclass, field
from enum import Enum, auto

from llamaserve.core.events import Notice
from llamaserve.core.model.card import ModelState
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.worker_process import WorkerProcess

log = logging.getLogger(__name__)

# An edit to any other key takes effect with the next request, with no reload.
_LOAD_KEYS = (
    *("path", "hf", "projector", "image_tokens", "context", "parallel", "rope"),
    *("gpu_layers", "gpu_memory", "kv_cache", "speculation", "draft", "rpc"),
)


class PoolState(Enum):
    LOADING = auto()  # it is being fetched, planned or started, and requests wait for it
    READY = auto()
    PAUSED = auto()  # another model needs its memory, so new requests wait, or it would never fall idle
    DRAINING = auto()  # it takes no new request, and stops after those that it has, loading first if they need it to
    STOPPING = auto()  # its worker, or its load, is on the way out


LEGAL_MOVES = {
    PoolState.LOADING: {PoolState.READY, PoolState.DRAINING, PoolState.STOPPING},
    PoolState.READY: {PoolState.PAUSED, PoolState.DRAINING, PoolState.STOPPING},
    PoolState.PAUSED: {PoolState.READY, PoolState.DRAINING, PoolState.STOPPING},
    PoolState.DRAINING: {PoolState.STOPPING},
    PoolState.STOPPING: set(),
}


def load_settings(spec: ModelSpec) -> tuple[object, ...]:
    return tuple(getattr(spec, key) for key in _LOAD_KEYS)


@dataclass(frozen=True)
class RunningModel:
    worker: WorkerProcess
    plan: Plan
    info: ModelInfo
    notices: tuple[Notice, ...] = ()  # of the plan and the load; every reply repeats them

    @property
    def context(self) -> int:
        return self.plan.options.context


@dataclass(eq=False)
class PooledModel:
    spec: ModelSpec
    last_used: float
    state: PoolState = PoolState.LOADING
    stage: ModelState = "loading"  # of the load, as clients are told
    progress: float | None = None
    users: int = 0  # requests that run or wait
    model: RunningModel | None = None
    error: Exception | None = None  # why there is no model
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # there is a model or an error

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def is_leaving(self) -> bool:
        return self.state in (PoolState.DRAINING, PoolState.STOPPING)

    @property
    def unloads_at(self) -> float | None:
        if self.users or not self.model or self.spec.idle_unload is None:
            return None
        return self.last_used + self.spec.idle_unload

    def move(self, state: PoolState) -> None:
        assert state is self.state or state in LEGAL_MOVES[self.state], f"{self.name}: {self.state} to {state}"
        self.state = state

    def report(self, stage: ModelState, progress: float | None = None) -> None:
        tenths = int((progress or 0) * 10)
        if stage in ("downloading", "converting") and (stage, tenths) != (self.stage, int((self.progress or 0) * 10)):
            log.info("%s %s: %d%%", stage.capitalize(), self.name, tenths * 10)
        self.stage, self.progress = stage, progress

    def serves(self, spec: ModelSpec) -> bool:
        """Whether a fresh load of `spec` would give this same model."""
        if self.model and (not self.model.worker.alive or self.model.plan.options.files.have_changed()):
            return False
        return load_settings(spec) == load_settings(self.spec)
