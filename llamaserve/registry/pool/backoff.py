"""Stops reloading a model that keeps dying, for longer each time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llamaserve.core.errors import WorkerDied
from llamaserve.registry.pool.loadable import Loadable

_PAUSES = 0, 0, 5, 10, 20, 40, 60  # seconds, after one death in a row, two, and so on


@dataclass(frozen=True)
class _Streak:
    loadable: Loadable
    deaths: int
    until: float
    last_error: str


class Backoff:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._streaks: dict[str, _Streak] = {}

    def check(self, wanted: Loadable) -> None:
        streak, name = self._streak(wanted), wanted.spec.name
        if streak and (wait := streak.until - self._clock()) > 0:
            raise WorkerDied(
                f"'{name}' has died {streak.deaths} times in a row, so it is not loaded again for "
                f"{math.ceil(wait)} s. Run `llamaserve doctor {name}`. {streak.last_error}"
            )

    def died(self, loadable: Loadable, error: WorkerDied) -> None:
        deaths = streak.deaths + 1 if (streak := self._streak(loadable)) else 1
        until = self._clock() + _PAUSES[min(deaths, len(_PAUSES)) - 1]
        self.worked(loadable)
        self._streaks[loadable.spec.name] = _Streak(loadable, deaths, until, error.message)

    def worked(self, loadable: Loadable) -> None:
        self._streaks = {name: each for name, each in self._streaks.items() if not each.loadable.loads_like(loadable)}

    def _streak(self, loadable: Loadable) -> _Streak | None:
        """An edited entry or a new file may be the cure, so each starts afresh."""
        return next((streak for streak in self._streaks.values() if streak.loadable.loads_like(loadable)), None)
