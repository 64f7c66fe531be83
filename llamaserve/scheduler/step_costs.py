"""What a step costs on this machine, learned from the steps that ran.

Cost is uneven: kernels take tokens in groups, so four can cost less than three. Sizes are therefore
measured one by one, for each band of depth. The curve's form is guessed only where no step has run.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

CLEAR_GAIN = 1.05  # estimates are noisy, so the plain step wins a near tie
_EXACT_SIZES = 32  # larger steps are filed under the nearest power of two
_GROUP = 4  # tokens; what one beyond a whole group costs is measured, and may be nothing
_SHALLOW = 512  # up to this depth, attention hardly bends the curve
_STALE_STEPS = 2000  # a size that once looked slow is tried again after this many
_UNTRIED = 1.1  # a size between two measured ones is seldom as cheap as the line between them
_TRIAL_SIZES, _FAIR_TRIAL = (2, 4, 8, 16, 32), 4
_PACE_GAIN, _OUTLIER = 0.3, 1.3


@dataclass
class _Measure:
    seconds: float
    step: int
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=15))


class StepCosts:
    def __init__(self) -> None:
        self._bands: dict[int, dict[int, _Measure]] = {}
        self._pace = 1.0  # a busy moment slows all sizes alike, so it is kept out of their measures
        self.steps = self._last_size = 0
        self._saves: deque[float] = deque(maxlen=15)

    def record_save(self, seconds: float) -> None:
        self._saves.append(seconds)

    def undo_cost(self, chances: Sequence[float], read: int, seconds: Callable[[int], float]) -> list[float]:
        """What each token of a draft adds for a model that can't go back, by its chance of being kept.

        The state is saved first. If the draft fails, it is restored, and the next step reads again the `read` tokens
        before the draft and those that were kept.
        """
        copy, token = median_low(self._saves or [0]), max(0, seconds(8) - seconds(1)) / 7
        failures = (before - chance for before, chance in pairwise([1, *chances]))
        return [(not kept) * copy + fails * (copy + token * (read + kept)) for kept, fails in enumerate(failures)]

    def record(self, size: int, depth: int, seconds: float) -> None:
        self.steps += 1
        filed = size if size <= _EXACT_SIZES else 2 ** round(math.log2(size))
        seconds *= filed / size / _load(depth) / self._pace
        band = self._bands.setdefault(_band(depth), {})
        measure = band.get(filed)
        if measure is None or self._is_stale(measure):
            measure = band[filed] = _Measure(seconds, self.steps)
        self._pace *= min(max(seconds / measure.seconds, 1 / _OUTLIER), _OUTLIER) ** _PACE_GAIN
        # Only a change of size shows how sizes compare, and size 1 is the unit. Were the measures to learn from
        # every step, they and the pace could drift apart together, and leave the sizes that rest behind.
        if len(measure.recent) < _FAIR_TRIAL or filed not in (1, self._last_size):
            measure.recent.append(seconds)
            measure.seconds = median_low(measure.recent)  # noise mostly adds time
        measure.step, self._last_size = self.steps, filed

    def curve(self, depth: int) -> Callable[[int], float]:
        """Seconds by step size. An unmeasured size is scaled from its nearest measured one."""
        shape = self._shallow_curve()
        measured = self._deep_measures(_band(depth)) or shape
        sizes, shaped = sorted(measured), _filled_in(shape)
        level = _load(depth) * self._pace

        def seconds(size: int) -> float:
            if measured is shape:
                return shaped(size) * level
            below, above = _neighbours(sizes, size)
            near = below if size * size <= below * above else above
            return measured[near] * shaped(size) / shaped(near) * level

        return seconds

    def _shallow_curve(self) -> dict[int, float]:
        """Each power of two is taken to be as cheap as it could be until it has had a fair trial.

        Otherwise a size that was measured in one bad moment would never run again.
        """
        measures = self._bands.get(0, {})
        curve = {size: measure.seconds for size, measure in measures.items()}
        if 1 in curve and len(curve) > 1:
            slope = max(0, min((seconds - curve[1]) / (size - 1) for size, seconds in curve.items() if size > 1))
            for size in _TRIAL_SIZES:
                measure = measures.get(size)
                if measure is None or len(measure.recent) < _FAIR_TRIAL or self._is_stale(measure):
                    curve[size] = curve[1] + slope * (size - 1)
        return curve

    def _deep_measures(self, wanted: int) -> dict[int, float]:
        """Those of the nearest band that has any, unless that is the shallow one."""
        for band in sorted(self._bands, key=lambda band: abs(band - wanted)):
            fresh = {size: m.seconds for size, m in self._bands[band].items() if band and not self._is_stale(m)}
            if fresh or not band:
                return fresh
        return {}

    def _is_stale(self, measure: _Measure) -> bool:
        return self.steps - measure.step > _STALE_STEPS


def _load(depth: int) -> float:
    """A rough allowance for depth, so that steps within one band compare fairly. The bands correct the rest."""
    return 1 + depth / _SHALLOW


def _band(depth: int) -> int:
    return int(math.log2(_load(depth)))


def _filled_in(curve: dict[int, float]) -> Callable[[int], float]:
    """An unmeasured size costs its whole groups, and then each stray token what it costs in a step of under a group."""
    without_strays = [size for size in sorted(curve) if size < _GROUP or not size % _GROUP] or sorted(curve)

    def on_line(size: int) -> float:
        return _interpolated(curve, without_strays, size)

    stray_seconds = max(0, on_line(_GROUP - 1) - on_line(1)) / (_GROUP - 2)

    def seconds(size: int) -> float:
        strays = size % _GROUP if size > _GROUP else 0
        return curve.get(size) or on_line(size - strays) + strays * stray_seconds

    return seconds


def _interpolated(curve: dict[int, float], sizes: list[int], size: int) -> float:
    if not sizes:
        return size
    below, above = _neighbours(sizes, size)
    if below == above:
        return curve[below] * size / below
    between = curve[below] + (curve[above] - curve[below]) * (size - below) / (above - below)
    return between * (_UNTRIED if size <= _EXACT_SIZES else 1)


def _neighbours(sizes: list[int], size: int) -> tuple[int, int]:
    index = bisect_left(sizes, size)
    above = sizes[min(index, len(sizes) - 1)]
    return above if above <= size else sizes[max(index - 1, 0)], above
