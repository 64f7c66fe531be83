"""What a step costs on this machine, learned from the steps that ran.

Cost is uneven: kernels take tokens in groups, so four can cost less than three. Sizes are therefore
measured one by one, for each band of depth, and nothing is assumed about the curve's form.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_EXACT_SIZES = 32  # larger steps are filed under the nearest power of two
_SHALLOW = 512  # up to this depth, attention hardly bends the curve
_STALE_STEPS = 2000  # a size that once looked slow is tried again after this many


@dataclass
class _Measure:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    step: int = 0

    @property
    def seconds(self) -> float:
        return sorted(self.recent)[(len(self.recent) - 1) // 2]  # noise only ever adds time


class StepCosts:
    def __init__(self) -> None:
        self._bands: dict[int, dict[int, _Measure]] = {}
        self._shape: dict[int, float] = {}  # the best shallow time of each size
        self._steps = 0

    def record(self, size: int, depth: int, seconds: float) -> None:
        self._steps += 1
        filed = size if size <= _EXACT_SIZES else 2 ** round(math.log2(size))
        seconds *= filed / size / _load(depth)
        measure = self._bands.setdefault(_band(depth), {}).setdefault(filed, _Measure())
        if self._is_stale(measure):
            measure.recent.clear()
        measure.recent.append(seconds)
        measure.step = self._steps
        if depth <= _SHALLOW:
            self._shape[filed] = min(seconds, self._shape.get(filed, math.inf))

    def curve(self, depth: int) -> Callable[[int], float]:
        """Seconds by step size. An unmeasured size is scaled from its nearest measured one."""
        measured = self._nearest_measures(depth)
        sizes, shape_sizes = sorted(measured), sorted(self._shape)

        def seconds(size: int) -> float:
            if not sizes:
                return float(size)
            below, above = _neighbours(sizes, size)
            near = below if size * size <= below * above else above
            scale = 1 if near == size else self._shaped(shape_sizes, size) / self._shaped(shape_sizes, near)
            return measured[near].seconds * scale * _load(depth)

        return seconds

    def _nearest_measures(self, depth: int) -> dict[int, _Measure]:
        wanted = _band(depth)
        for band in sorted(self._bands, key=lambda band: abs(band - wanted)):
            if fresh := {size: m for size, m in self._bands[band].items() if not self._is_stale(m)}:
                return fresh
        return {}

    def _shaped(self, sizes: list[int], size: int) -> float:
        if not sizes:
            return size
        below, above = _neighbours(sizes, size)
        if below == above:
            return self._shape[below] * size / below
        return self._shape[below] + (self._shape[above] - self._shape[below]) * (size - below) / (above - below)

    def _is_stale(self, measure: _Measure) -> bool:
        return self._steps - measure.step > _STALE_STEPS


def _load(depth: int) -> float:
    """A rough allowance for depth, so that steps within one band compare fairly. The bands correct the rest."""
    return 1 + depth / _SHALLOW


def _band(depth: int) -> int:
    return round(2 * math.log2(_load(depth)))


def _neighbours(sizes: list[int], size: int) -> tuple[int, int]:
    index = bisect_left(sizes, size)
    above = sizes[min(index, len(sizes) - 1)]
    return above if above <= size else sizes[max(index - 1, 0)], above
