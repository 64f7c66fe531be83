"""Stops reloading a model that keeps dying, for longer each time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llamaserve.core.errors import WorkerDied
from llamaserve.registry.pool.loadable import Loadable

_PAUSES = 0, 0, 5, 10, 20, 40, 60  # seconds after one death in a row, two, and so on; chosen by hand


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
        """Raises WorkerDied if the model has died too recently to be loaded again."""
        streak, name, now = self._find_streak(wanted), wanted.spec.name, self._clock()
        if streak and streak.until > now:
            raise WorkerDied(
                f"'{name}' has died {streak.deaths} times in a row, so it is not loaded again for "
                f"{math.ceil(streak.until - now)} s. Run `llamaserve doctor {name}`. {streak.last_error}"
            )

    def record_death(self, loadable: Loadable, error: WorkerDied) -> None:
        streak = self._find_streak(loadable)
        deaths = streak.deaths + 1 if streak else 1
        until = self._clock() + _PAUSES[min(deaths, len(_PAUSES)) - 1]
        self.reset(loadable)
        self._streaks[loadable.spec.name] = _Streak(loadable, deaths, until, error.message)

    def reset(self, loadable: Loadable) -> None:
        self._streaks = {name: each for name, each in self._streaks.items() if not each.loadable.loads_like(loadable)}

    def _find_streak(self, loadable: Loadable) -> _Streak | None:
        """Returns the model's run of deaths. An edited entry or a new file may be the cure, so each starts afresh."""
        return next((streak for streak in self._streaks.values() if streak.loadable.loads_like(loadable)), None)
