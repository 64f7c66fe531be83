"""Notices a worker that has stopped making progress while somebody waits for it.

It counts its own checks, not the time, so a machine's sleep does not count. A step may take any time while the worker
uses the CPU or the disk. Work on a GPU or a node shows as neither, so a step gets a multiple of the longest so far.
"""

from llamaserve.core import wire
from llamaserve.core.errors import TimedOut
from llamaserve.registry.activity import Activity

CHECK_SECONDS = 0.5
# These were chosen by hand.
_LOAD_PATIENCE = 3  # times the limit
_STEP_PATIENCE = 10  # times the longest step


class Watchdog:
    def __init__(self, name: str, load: wire.Load, activity: Activity) -> None:
        self._name, self._activity = name, activity
        self._limit, self._options = load.resources.stall_seconds, load.plan.options
        self._pong = wire.Pong(0, 0)
        self._silent = self._stuck = 0.0  # seconds since it last sent anything, and since a step last ended

    def record_message(self, message: object) -> None:
        self._silent = 0
        if isinstance(message, wire.Pong):
            has_moved = message.step is None or message.step != self._pong.step
            self._pong = message
        else:
            has_moved = not isinstance(message, wire.Answer)  # those come from another thread than the steps
        if has_moved:
            self._stuck = 0

    def reset(self) -> None:
        self._silent = self._stuck = 0

    @property
    def wants_ping(self) -> bool:
        return self._stuck > CHECK_SECONDS

    def check(self, *, is_loaded: bool) -> TimedOut | None:
        """Counts one interval of waiting. Returns the error to kill the worker with, if it has stalled."""
        if self.wants_ping and self._activity.has_worked():
            self.reset()
        self._silent += CHECK_SECONDS
        self._stuck += CHECK_SECONDS
        patience = self._limit + _STEP_PATIENCE * self._pong.step_seconds if is_loaded else _LOAD_PATIENCE * self._limit
        if self._silent > self._limit + 2 * CHECK_SECONDS:
            cause = "Its process was frozen or suspended"
        elif self._stuck <= patience + 2 * CHECK_SECONDS:
            return None
        elif self._options.rpc and self._options.gpu_layers:
            cause = f"Its node ({', '.join(self._options.rpc)}) is frozen or out of reach; restart it"
        else:
            cause = "Its GPU's driver or its disk is stuck" if self._options.gpu_layers else "Its disk may be stuck"
        return TimedOut(
            f"The worker of '{self._name}' timed out: it made no progress for {self._stuck:.0f} s"
            f"{'' if is_loaded else ' of its load'}, so it was killed. {cause}. The next request loads the model again."
        )
