"""Notices a worker that has stopped making progress while somebody waits for it.

It counts its own looks, not the time, so a machine that wakes from sleep has lost nothing. A step may take any time
while the worker computes or reads. Only a GPU or a node works unseen, and gets a multiple of its longest step.
"""

from llamaserve.core import wire
from llamaserve.core.errors import TimedOut
from llamaserve.registry.activity import Activity

LOOK_SECONDS = 0.5

_LOAD_PATIENCE, _STEP_PATIENCE = 3, 10  # times the limit, and times the longest step


class Watchdog:
    def __init__(self, name: str, load: wire.Load, activity: Activity) -> None:
        self._name, self._activity = name, activity
        self._limit, self._options = load.resources.stall_seconds, load.plan.options
        self._pong = wire.Pong(0, 0)
        self._silent = self._stuck = 0.0  # seconds since it last sent anything, and since a step last ended

    def heard(self, message: object) -> None:
        self._silent = 0
        if isinstance(message, wire.Pong):
            has_moved, self._pong = message.step is None or message.step != self._pong.step, message
        else:
            has_moved = not isinstance(message, wire.Answer)  # those come from another thread than the steps
        if has_moved:
            self._stuck = 0

    def rest(self) -> None:
        self._silent = self._stuck = 0

    @property
    def wants_ping(self) -> bool:
        return self._stuck > LOOK_SECONDS

    def look(self, *, is_loaded: bool) -> TimedOut | None:
        if self.wants_ping and self._activity.has_worked():
            self.rest()
        self._silent, self._stuck = self._silent + LOOK_SECONDS, self._stuck + LOOK_SECONDS
        patience = self._limit + _STEP_PATIENCE * self._pong.step_seconds if is_loaded else _LOAD_PATIENCE * self._limit
        if self._silent > self._limit + 2 * LOOK_SECONDS:
            cause = "Its process was frozen or suspended"
        elif self._stuck <= patience + 2 * LOOK_SECONDS:
            return None
        elif self._options.rpc and self._options.gpu_layers:
            cause = f"Its node ({', '.join(self._options.rpc)}) is frozen or out of reach; restart it"
        else:
            cause = "Its GPU's driver or its disk is stuck" if self._options.gpu_layers else "Its disk may be stuck"
        return TimedOut(
            f"The worker of '{self._name}' timed out: it made no progress for {self._stuck:.0f} s"
            f"{'' if is_loaded else ' of its load'}, so it was killed. {cause}. The next request loads the model again."
        )
