"""Stops reloading a model that keeps dying, for longer each time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from llamaserve.core.errors import WorkerDied
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.pool.pooled_model import load_settings

_PAUSES = 0, 0, 5, 10, 20, 40, 60  # seconds, after one death in a row, two, and so on


@dataclass(frozen=True)
class _Streak:
    settings: tuple[object, ...]
    deaths: int
    until: float
    last_error: str


class Backoff:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._streaks: dict[str, _Streak] = {}

    def check(self, spec: ModelSpec) -> None:
        streak = self._streak(spec)
        if streak and (wait := streak.until - self._clock()) > 0:
            raise WorkerDied(
                f"'{spec.name}' has died {streak.deaths} times in a row, so it is not loaded again for "
                f"{math.ceil(wait)} s. Run `llamaserve doctor {spec.name}`. {streak.last_error}"
            )

    def died(self, spec: ModelSpec, error: WorkerDied) -> None:
        deaths = streak.deaths + 1 if (streak := self._streak(spec)) else 1
        until = self._clock() + _PAUSES[min(deaths, len(_PAUSES)) - 1]
        self._streaks[spec.name] = _Streak(load_settings(spec), deaths, until, error.message)

    def worked(self, spec: ModelSpec) -> None:
        self._streaks.pop(spec.name, None)

    def _streak(self, spec: ModelSpec) -> _Streak | None:
        """An edited entry may be the cure, so it starts afresh."""
        streak = self._streaks.get(spec.name)
        return streak if streak and streak.settings == load_settings(spec) else None
