"""How a step's cost grows with `n_past`, learned from the steps that ran. It is steep on a CPU, and flat on a GPU."""

import math
from itertools import combinations
from statistics import median

# These were chosen by hand. A growth is the share of a step's cost at depth 0 that each token of depth adds.
_USUAL_GROWTH, _MOST_GROWTH = 1 / 5000, 1 / 250
_LEAST_SPAN = 256  # tokens of depth between two steps, below which noise hides the growth
_CELL_SCALE, _CELLS_PER_DOUBLING = 512, 4


class DepthGrowth:
    """Fits a line through the fastest step at each depth, for each step size. Noise only ever adds time."""

    def __init__(self) -> None:
        self._fastest: dict[int, dict[int, tuple[float, int]]] = {}  # seconds and n_past, by size and range of depth
        self._growth: dict[int, float] = {}  # by size

    def record(self, size: int, n_past: int, seconds: float) -> None:
        cells = self._fastest.setdefault(size, {})
        cell = int(_CELLS_PER_DOUBLING * math.log2(1 + n_past / _CELL_SCALE))
        if cell not in cells or seconds < cells[cell][0]:
            cells[cell] = seconds, n_past
            self._fit(size)

    def factor(self, size: int, start: int, n_past: int) -> float:
        """Returns how many times a step costs at `n_past` what it costs at `start`, going by the nearest known size."""
        nearest = min(self._growth, key=lambda known: abs(math.log(known / size)), default=size)
        growth = self._growth.get(nearest, _USUAL_GROWTH)
        return (1 + growth * n_past) / (1 + growth * start)

    def _fit(self, size: int) -> None:
        """Takes the median slope between the steps (Theil-Sen), so that a busy spell at one depth does not tilt it."""
        steps = self._fastest[size].values()
        slopes = [
            (seconds - other_seconds) / (n_past - other_n_past)
            for (seconds, n_past), (other_seconds, other_n_past) in combinations(steps, 2)
            if abs(n_past - other_n_past) >= _LEAST_SPAN
        ]
        if slopes:
            slope = max(median(slopes), 0)
            at_depth_0 = median(seconds - slope * n_past for seconds, n_past in steps)
            self._growth[size] = min(slope / at_depth_0, _MOST_GROWTH) if at_depth_0 > 0 else _MOST_GROWTH
