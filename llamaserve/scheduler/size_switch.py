"""What it costs to leave a run of one-token steps, learned from the steps that ran.

CUDA replays a recorded graph while steps keep their size. After a step of another size, the next two are slower: one
runs without a recording, and one makes it. On a CPU there is no such cost.
"""

from collections import deque
from statistics import median_low

_SLOW_STEPS = 2
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 15
_NOISE = 1.1  # a smaller ratio counts as none; chosen by hand


class SizeSwitch:
    def __init__(self) -> None:
        self._run: list[float] | None = None  # seconds of the one-token steps since a switch; None once it has settled
        # For each slow step, its seconds over those of the first settled step of the same run.
        self._ratios: list[deque[float]] = [deque(maxlen=_MOST_SAMPLES) for _ in range(_SLOW_STEPS)]

    def record(self, size: int, seconds: float) -> float:
        """Learns from a step, and returns the seconds that it would have taken with no switch before it."""
        if size > 1:
            self._run = []
        elif self._run is not None and len(self._run) < _SLOW_STEPS:
            self._run.append(seconds)
            return seconds / self._ratio(len(self._run) - 1)
        elif self._run is not None:
            for ratios, slow in zip(self._ratios, self._run, strict=True):
                ratios.append(slow / seconds)
            self._run = None
        return seconds

    @property
    def lost_steps(self) -> float:
        """The time, in one-token steps, that a larger step would now cost the steps after it."""
        return 0 if self._run == [] else sum(self._ratio(index) - 1 for index in range(_SLOW_STEPS))

    def _ratio(self, index: int) -> float:
        ratios = self._ratios[index]
        ratio = median_low(ratios) if len(ratios) >= _LEAST_SAMPLES else 1
        return ratio if ratio > _NOISE else 1
