"""One model in the pool, from its download to the exit of its worker."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.events import Notice
from llamaserve.core.model.card import ModelState
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.worker_process import WorkerProcess
from llamaserve.registry.stamp import Stamp, stamp

log = logging.getLogger(__name__)

# An edit to any other key takes effect with the next request, with no reload.
_LOAD_KEYS = "path", "hf", "context", "parallel", "rope", "gpu_layers", "gpu_memory", "kv_cache", "speculation", "rpc"


def load_settings(spec: ModelSpec) -> tuple[object, ...]:
    return tuple(getattr(spec, key) for key in _LOAD_KEYS)


@dataclass(frozen=True)
class FileVersion:
    """Differs once the file has been edited, replaced or deleted."""

    path: Path
    stamp: Stamp

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        return cls(path, stamp(path))

    @property
    def modified(self) -> float:
        return self.stamp[0] / 1e9 if self.stamp else 0


@dataclass(frozen=True)
class RunningModel:
    worker: WorkerProcess
    plan: Plan
    info: ModelInfo
    file: FileVersion
    notices: tuple[Notice, ...] = ()  # of the plan and the load; every reply repeats them

    @property
    def context(self) -> int:
        return self.plan.options.context


@dataclass(eq=False)
class PooledModel:
    spec: ModelSpec
    last_used: float
    state: ModelState = "loading"
    progress: float | None = None
    users: int = 0  # requests that run or wait
    leaving: bool = False  # it takes no new request, and is unloaded after its last
    model: RunningModel | None = None
    error: Exception | None = None  # why there is no model
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # there is a model or an error

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def unloads_at(self) -> float | None:
        if self.users or not self.model or self.spec.idle_unload is None:
            return None
        return self.last_used + self.spec.idle_unload

    def report(self, state: ModelState, progress: float | None = None) -> None:
        tenths = int((progress or 0) * 10)
        if state in ("downloading", "converting") and (state, tenths) != (self.state, int((self.progress or 0) * 10)):
            log.info("%s %s: %d%%", state.capitalize(), self.name, tenths * 10)
        self.state, self.progress = state, progress

    def serves(self, spec: ModelSpec) -> bool:
        """Whether a fresh load of `spec` would give this same model."""
        if self.model and not (self.model.worker.alive and self.model.file == FileVersion.of(self.model.file.path)):
            return False
        return load_settings(spec) == load_settings(self.spec)
