"""How many CPU threads a step should use, learned from the steps themselves.

A step waits for its slowest thread, so while another program holds a core, fewer threads can be twice as fast.
Now and then a few steps try a neighbouring count, and are compared with the steps of the same size just before them.
The constants were chosen by hand, and checked on two real cores and on simulated machines of up to eight.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean

_MAX_DECODE_STEP = 64  # tokens; a larger step counts as a prefill
_SLOWDOWN = 1.5  # against the usual time, which calls for a trial of fewer threads
_DRIFT = 1.02  # how fast the usual time follows steps that are slower
_MIN_GAIN = 1.1  # that fewer threads must show. More threads win a tie.
_MIN_LOSS = 1 / 8  # of a failed trial's time, so that a near tie is not tried again at once
_PAUSE_SECONDS = 0.5  # after which earlier steps say nothing of the machine as it is now
_BACKOFF_MORE, _BACKOFF_FEWER = 30, 400  # times what a trial lost, before the next in its direction


@dataclass
class _Trial:
    index: int  # of the count that is being tried
    ratios: list[float] = field(default_factory=list)  # of each step's time to that of the steps before the trial


class ThreadCount:
    """The count for one kind of step. Only one that `explores` tries fewer threads without seeing a slowdown first."""

    def __init__(self, most: int, trial_steps: int, *, explores: bool) -> None:
        self._counts = sorted({most, *(max(1, count) for count in (most - 1, most * 3 // 4, most // 2, most // 4))})
        self.index = len(self._counts) - 1  # of the count in use
        self._trial_steps = trial_steps
        self._min_samples = max(1, trial_steps // 2)
        self._explores = explores
        self._trial: _Trial | None = None
        # Both hold seconds a token: the latest by size bucket, and the usual by size bucket and `n_past` bucket.
        self._recent: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=trial_steps))
        self._usual: dict[tuple[int, int], float] = {}
        self._slow_steps = 0  # in a row
        self._stride = 1  # how many counts down the next trial of fewer threads goes
        self._last_step_at = self._try_more_at = -math.inf  # clock times
        self._try_fewer_in = 0.0 if explores else math.inf  # seconds of steps

    def choose(self, size: int, now: float) -> int:
        """Returns the threads for the next step, and starts a trial if one is due and has steps to be compared with."""
        if now - self._last_step_at > _PAUSE_SECONDS:
            self._recent.clear()
            self._trial = None
        if len(self._recent[_size_bucket(size)]) < self._min_samples:
            return self._counts[self.index]
        if not self._trial and self._try_fewer_in <= 0 and self.index > 0:
            self._trial = _Trial(max(0, self.index - self._stride))
        if not self._trial and now >= self._try_more_at and self.index < len(self._counts) - 1:
            self._trial = _Trial(self.index + 1)
        return self._counts[self._trial.index if self._trial else self.index]

    def record(self, size: int, n_past: int, threads: int, seconds: float, now: float) -> None:
        """Learns from a step. A trial's step counts towards its verdict, and a run of slow ones calls for a trial."""
        self._last_step_at = now
        bucket, per_token = _size_bucket(size), seconds / size
        if self._trial and threads != self._counts[self.index]:
            self._trial.ratios.append(per_token / fmean(self._recent[bucket]))
            self._judge(self._trial, seconds, now)
            return
        self._try_fewer_in -= seconds
        n_past_bucket = int(4 * math.log2(1 + n_past / 512))  # four to each doubling
        usual = self._usual.get((bucket, n_past_bucket)) or self._usual.get((bucket, n_past_bucket - 1), per_token)
        self._usual[bucket, n_past_bucket] = min(per_token, usual * _DRIFT)
        self._slow_steps = self._slow_steps + 1 if per_token > usual * _SLOWDOWN else 0
        if self._slow_steps == 1:
            self._recent.clear()  # they were taken on a quieter machine
        self._recent[bucket].append(per_token)
        if self._slow_steps >= self._min_samples:
            self.try_fewer()

    def try_fewer(self) -> None:
        self._try_fewer_in = 0

    def switch(self, index: int, now: float, step_seconds: float = 0) -> None:
        """Adopts a count. A further move the same way may be tried at once, but the way back has just lost."""
        if index < self.index:
            self._try_fewer_in = 0
            self._try_more_at = now + _BACKOFF_MORE * step_seconds
        else:
            self._try_more_at = now
            self._back_off_fewer(step_seconds)
        self.index, self._trial, self._stride = index, None, 1
        self._recent.clear()
        self._usual.clear()

    def _judge(self, trial: _Trial, seconds: float, now: float) -> None:
        """Adopts the trial's count, drops it, or lets the trial go on.

            ratio = mean(trial step / earlier steps), times _MIN_GAIN for fewer threads
            loss = the trial's seconds * max(1 - 1 / ratio, _MIN_LOSS)

        A whole trial wins with a ratio below 1, and one above _MIN_GAIN ends it early. The next trial waits for a
        multiple of the loss, so failed ones cost about 1/30 of the time upwards and 1/400 downwards.
        """
        is_fewer = trial.index < self.index
        is_whole = len(trial.ratios) >= self._trial_steps
        ratio = fmean(trial.ratios) * _MIN_GAIN if is_fewer else fmean(trial.ratios)
        if is_whole and ratio < 1:
            self.switch(trial.index, now, seconds)
        elif is_whole or ratio > _MIN_GAIN:
            loss = seconds * len(trial.ratios) * max(1 - 1 / ratio, _MIN_LOSS)
            self._trial, self._slow_steps = None, 0
            if not is_fewer:
                self._try_more_at = now + _BACKOFF_MORE * loss
            elif trial.index > 0 and ratio < _SLOWDOWN:
                self._stride += 1  # while any thread shares a core, one fewer changes little
            else:
                self._usual.clear()  # if the machine is slower, threads are not the cause
                self._stride = 1
                self._back_off_fewer(loss)

    def _back_off_fewer(self, loss: float) -> None:
        self._try_fewer_in = _BACKOFF_FEWER * loss if self._explores else math.inf


class ThreadCounts:
    """One count for decodes and one for prefills. A prefill step is too long to explore with, so it follows decodes."""

    def __init__(self, most: int) -> None:
        self._decode = ThreadCount(most, trial_steps=4, explores=True)
        self._prefill = ThreadCount(most, trial_steps=1, explores=False)

    def choose(self, size: int, now: float) -> int:
        return self._count_for(size).choose(size, now)

    def record(self, size: int, n_past: int, threads: int, seconds: float, now: float) -> None:
        before = self._decode.index
        self._count_for(size).record(size, n_past, threads, seconds, now)
        if self._decode.index < min(before, self._prefill.index):
            self._prefill.try_fewer()
        elif self._decode.index > max(before, self._prefill.index):
            self._prefill.switch(self._decode.index, now)

    def _count_for(self, size: int) -> ThreadCount:
        return self._decode if size <= _MAX_DECODE_STEP else self._prefill


def _size_bucket(size: int) -> int:
    """Groups the step sizes that cost about the same a token: exact up to 16, and then two to each doubling."""
    return size if size <= 16 else round(2 ** (round(2 * math.log2(size)) / 2))
