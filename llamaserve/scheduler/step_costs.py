"""What a step costs on this machine, learned from the steps that ran.

Cost is uneven: kernels take tokens in groups, so four can cost less than three. Each size is therefore measured by
itself, in each band of `n_past` (0 to 511, 512 to 1535, and so on). The curve is estimated only where no step has run.

    seconds(size, n_past) = base[band(n_past)][bucket(size)] * size / bucket(size) * growth * slowdown

`base` is the cost at the start of the band, and `growth` is what the depth has added since.

`_GROUP` was measured on x86 kernels. The other constants were chosen by hand, and checked on two CPU cores.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from statistics import median_low

from llamaserve.scheduler.depth_growth import DepthGrowth
from llamaserve.scheduler.size_switch import SizeSwitch

CLEAR_GAIN = 1.05  # by which a choice must beat the plain step, since estimates are noisy
_MAX_EXACT_SIZE = 32  # the bucket of a larger step is the nearest power of two
_GROUP = 4  # tokens that the kernels take at once
_FIRST_BAND = 512  # up to this `n_past`, attention hardly bends the curve
_STALE_STEPS = 2000  # a size that once looked slow is tried again after this many
_UNMEASURED_MARKUP = 1.1  # a size between two measured ones is seldom as cheap as the line between them
_TRIAL_SIZES = 2, 4, 8, 16, 32
_MIN_SAMPLES, _MAX_SAMPLES = 4, 15  # of one size: before it is trusted, and that are remembered
_SLOWDOWN_RATE, _MAX_SURPRISE = 0.3, 1.3

CostCurve = Callable[[int], float]  # the seconds of a step, by its number of tokens


@dataclass
class _Measurement:
    seconds: float  # the formula's `base`
    last_step: int
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))


class StepCosts:
    def __init__(self) -> None:
        self.steps = 0
        self._bands: dict[int, dict[int, _Measurement]] = {}  # by band, then by bucket
        self._slowdown = 1.0  # a busy moment slows all sizes alike, so it is kept out of their measurements
        self._growth = DepthGrowth()
        self._switch = SizeSwitch()
        self._last_bucket = 0
        self._save_seconds: deque[float] = deque(maxlen=_MAX_SAMPLES)

    def record(self, size: int, n_past: int, seconds: float) -> None:
        """Learns from one step, whose `sample` is the `base` that would have predicted it exactly.

        slowdown *= clamp(sample / base, 1 / _MAX_SURPRISE, _MAX_SURPRISE) ** _SLOWDOWN_RATE
        base = the low median of the recent samples, since noise mostly adds time
        """
        self.steps += 1
        bucket = size if size <= _MAX_EXACT_SIZE else 2 ** round(math.log2(size))
        seconds = self._switch.record(size, seconds) * bucket / size
        self._growth.record(bucket, n_past, seconds)
        sample = seconds / self._growth.factor(bucket, _band_start(_band(n_past)), n_past) / self._slowdown
        band = self._bands.setdefault(_band(n_past), {})
        if bucket not in band or self._is_stale(band[bucket]):
            band[bucket] = _Measurement(sample, self.steps)
        measurement = band[bucket]
        surprise = min(max(sample / measurement.seconds, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        self._slowdown *= surprise**_SLOWDOWN_RATE
        # Only a change of size shows how sizes compare, and size 1 is the unit. If `base` learned from every step,
        # it and the slowdown could drift apart together, and leave behind the sizes that have not run of late.
        if len(measurement.samples) < _MIN_SAMPLES or bucket not in (1, self._last_bucket):
            measurement.samples.append(sample)
            measurement.seconds = median_low(measurement.samples)
        measurement.last_step = self.steps
        self._last_bucket = bucket

    def record_save(self, seconds: float) -> None:
        """Learns how long it takes to save a recurrent state before a draft."""
        self._save_seconds.append(seconds)

    def switch_cost(self, seconds: CostCurve) -> float:
        """Returns the seconds that later steps lose if this one has more than its one token."""
        return self._switch.lost_steps * seconds(1)

    def undo_cost(self, probs: Sequence[float], n_pending: int, seconds: CostCurve) -> list[float]:
        """Returns the expected seconds that each token of a draft adds for a recurrent model, which can't truncate.

        The state is copied out once, which the first token pays for. If token i is the first to be rejected, the state
        is copied back, and the next step runs the `n_pending` tokens before the draft and the i accepted ones again:

            cost[i] = (probs[i - 1] - probs[i]) * (copy + per_token * (n_pending + i))
        """
        copy = median_low(self._save_seconds or [0])
        per_token = max(0, seconds(8) - seconds(1)) / 7  # the slope over the sizes that drafts have
        costs = [
            (before - prob) * (copy + per_token * (n_pending + index))
            for index, (before, prob) in enumerate(pairwise([1, *probs]))
        ]
        if costs:
            costs[0] += copy
        return costs

    def curve(self, n_past: int) -> CostCurve:
        """Returns the cost of each step size at `n_past`.

        The first band gives the curve's shape. In a later band, that is scaled to the nearest size measured there.
        """
        shape = _fill_gaps(self._first_band())
        band, measured = self._nearest_later_band(_band(n_past))
        sizes = sorted(measured)

        @cache
        def scale(size: int) -> float:
            return self._growth.factor(size, _band_start(band), n_past) * self._slowdown

        def seconds(size: int) -> float:
            if not measured:
                return shape(size) * scale(1)
            below, above = _neighbours(sizes, size)
            nearest = below if size * size <= below * above else above
            return measured[nearest] * shape(size) / shape(nearest) * scale(nearest)

        return seconds

    def _first_band(self) -> dict[int, float]:
        """Returns `base` by size for the first band, with each trial size as cheap as it could be until it is trusted.

        Otherwise a size that was measured in one bad moment would never run again.
        """
        band = self._bands.get(0, {})
        curve = {size: measurement.seconds for size, measurement in band.items()}
        if 1 in curve and len(curve) > 1:
            slope = max(0, min((seconds - curve[1]) / (size - 1) for size, seconds in curve.items() if size > 1))
            for size in _TRIAL_SIZES:
                if size not in band or len(band[size].samples) < _MIN_SAMPLES or self._is_stale(band[size]):
                    curve[size] = curve[1] + slope * (size - 1)
        return curve

    def _nearest_later_band(self, wanted: int) -> tuple[int, dict[int, float]]:
        """Returns the nearest band with fresh measurements, with `base` by size. That is empty for the first band."""
        for band in sorted(self._bands, key=lambda band: abs(band - wanted)):
            if band == 0:
                break
            fresh = {size: each.seconds for size, each in self._bands[band].items() if not self._is_stale(each)}
            if fresh:
                return band, fresh
        return 0, {}

    def _is_stale(self, measurement: _Measurement) -> bool:
        return self.steps - measurement.last_step > _STALE_STEPS


def _band(n_past: int) -> int:
    return int(math.log2(1 + n_past / _FIRST_BAND))


def _band_start(band: int) -> int:
    return _FIRST_BAND * ((1 << band) - 1)


def _fill_gaps(measured: dict[int, float]) -> CostCurve:
    """Returns a curve for all sizes.

    An unmeasured size costs its whole groups, and for each token of the remainder what one adds within the first group.
    """
    round_sizes = [size for size in sorted(measured) if size < _GROUP or size % _GROUP == 0] or sorted(measured)

    def interpolate(size: int) -> float:
        if not round_sizes:
            return size
        below, above = _neighbours(round_sizes, size)
        if below == above:
            return measured[below] * size / below
        between = measured[below] + (measured[above] - measured[below]) * (size - below) / (above - below)
        return between * _UNMEASURED_MARKUP if size <= _MAX_EXACT_SIZE else between

    per_extra_token = max(0, interpolate(_GROUP - 1) - interpolate(1)) / (_GROUP - 2)

    def seconds(size: int) -> float:
        remainder = size % _GROUP if size > _GROUP else 0
        return measured.get(size) or interpolate(size - remainder) + remainder * per_extra_token

    return seconds


def _neighbours(sizes: list[int], size: int) -> tuple[int, int]:
    """Returns the sorted sizes' nearest below and above `size`. They are equal for a match, or beyond either end."""
    index = bisect_left(sizes, size)
    above = sizes[min(index, len(sizes) - 1)]
    below = above if above <= size else sizes[max(index - 1, 0)]
    return below, above
