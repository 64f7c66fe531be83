"""One model in the pool, from its plan to the exit of its worker."""

import asyncio
import math
from dataclasses import dataclass, field
from enum import Enum, auto

from llamaserve.core.events import Notice
from llamaserve.core.model.info import ModelInfo
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.loadable import Loadable
from llamaserve.registry.pool.worker_process import WorkerProcess


class PoolState(Enum):
    LOADING = auto()  # it is being planned or started, and requests wait for it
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


@dataclass(frozen=True)
class RunningModel:
    """A loaded model, as a request gets it from the pool."""

    worker: WorkerProcess
    plan: Plan
    info: ModelInfo
    notices: tuple[Notice, ...] = ()  # of the plan and the load; every reply repeats them

    @property
    def context(self) -> int:
        return self.plan.options.context


@dataclass
class EntryUse:
    """How one catalog entry uses a worker."""

    spec: ModelSpec
    last_used: float
    keep_alive: float | None = None  # the latest that a request named, which overrides `idle_unload`
    users: int = 0

    @property
    def expires_at(self) -> float:
        seconds = self.spec.idle_unload if self.keep_alive is None else self.keep_alive
        return math.inf if self.users or seconds is None else self.last_used + seconds

    @property
    def why_expired(self) -> str:
        if self.keep_alive is None:
            return f"after {self.spec.idle_unload:g} s unused (idle_unload)"
        return f"after {self.keep_alive:g} s unused (a request's keep_alive)"


@dataclass(eq=False)
class PooledModel:
    """The pool's record of one worker, which all the catalog entries that load alike share."""

    loadable: Loadable  # of the entry that asked first
    last_used: float
    wanted_context: int = 0  # the last that a request asked for, and that needs no new plan
    entries: dict[str, EntryUse] = field(default_factory=dict)  # by name
    state: PoolState = PoolState.LOADING
    progress: float | None = None
    users: int = 0  # requests that run or wait
    plan: Plan | None = None  # set once there is memory for it
    displaced: list[Loadable] = field(default_factory=list)  # evicted for it; they wait until it has a plan
    model: RunningModel | None = None
    error: Exception | None = None  # why there is no model
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # there is a model or an error

    @property
    def name(self) -> str:
        return ", ".join(self.entries) or self.loadable.spec.name

    @property
    def is_leaving(self) -> bool:
        return self.state in (PoolState.DRAINING, PoolState.STOPPING)

    @property
    def unloads_at(self) -> float | None:
        """The time at which the last of its entries expires, or None if one does not."""
        latest = max(use.expires_at for use in self.entries.values())
        return latest if self.model and latest < math.inf else None

    def move(self, state: PoolState) -> None:
        assert state is self.state or state in LEGAL_MOVES[self.state], f"{self.name}: {self.state} to {state}"
        self.state = state

    def report(self, progress: float) -> None:
        self.progress = progress
