"""How many threads a step should use, learned from the steps themselves.

A step waits for its slowest thread, so while another program holds a core, fewer threads can be twice as fast.
Now and then a few steps try the next count, and are compared with the steps of the same size just before them.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean

_LARGEST_REPLY_STEP = 64  # tokens
_SLOWDOWN = 1.5  # against the usual time, which calls for a try with fewer threads
_DRIFT = 1.02  # how fast the usual time follows steps that are slower
_GAIN = 1.1  # that fewer threads must show. More threads win a tie.
_PAUSE_SECONDS = 0.5  # after which earlier steps say nothing of the machine as it is now
_PATIENCE_UP, _PATIENCE_DOWN = 30, 400  # times what the last try lost, before the next


@dataclass
class _Trial:
    rung: int
    slowness: list[float] = field(default_factory=list)  # of its steps, against those before it


class ThreadCount:
    """For one kind of step. A trial takes `steps` of them, and ends sooner if it is clearly losing."""

    def __init__(self, most: int, steps: int, *, explores: bool) -> None:
        self._ladder = sorted({most, *(max(1, count) for count in (most - 1, most * 3 // 4, most // 2, most // 4))})
        self._steps, self._explores = steps, explores
        self.rung = len(self._ladder) - 1
        self._trial: _Trial | None = None
        self._recent: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=steps))  # by size
        self._usual: dict[tuple[int, int], float] = {}  # by size and depth
        self._slow_steps = 0
        self._drop = 1  # rungs, for the next try with fewer
        self._last_step = self._up_at = -math.inf  # clock times
        self._down_in = 0.0 if explores else math.inf  # seconds of steps

    def choose(self, size: int, now: float) -> int:
        if now - self._last_step > _PAUSE_SECONDS:
            self._recent.clear()
            self._trial = None
        if len(self._recent[_filed(size)]) < max(1, self._steps // 2):
            return self._ladder[self.rung]
        if not self._trial and self._down_in <= 0 and self.rung > 0:
            self._trial = _Trial(max(0, self.rung - self._drop))
        if not self._trial and now >= self._up_at and self.rung < len(self._ladder) - 1:
            self._trial = _Trial(self.rung + 1)
        return self._ladder[self._trial.rung if self._trial else self.rung]

    def record(self, size: int, depth: int, threads: int, seconds: float, now: float) -> None:
        self._last_step, pace = now, seconds / size
        if self._trial and threads != self._ladder[self.rung]:
            self._trial.slowness.append(pace / fmean(self._recent[_filed(size)]))
            self._judge(self._trial, seconds, now)
            return
        self._down_in -= seconds
        key = _filed(size), int(4 * math.log2(1 + depth / 512))
        usual = self._usual.get(key) or self._usual.get((key[0], key[1] - 1), pace)
        self._usual[key] = min(pace, usual * _DRIFT)
        self._slow_steps = self._slow_steps + 1 if pace > usual * _SLOWDOWN else 0
        if self._slow_steps == 1:
            self._recent.clear()  # they were taken on a quieter machine
        self._recent[key[0]].append(pace)
        if self._slow_steps >= max(1, self._steps // 2):
            self.try_fewer()

    def try_fewer(self) -> None:
        self._down_in = 0

    def move(self, rung: int, now: float, step_seconds: float = 0) -> None:
        is_down, self.rung, self._trial = rung < self.rung, rung, None
        self._drop = 1
        self._recent.clear()
        self._usual.clear()
        # The same way again may be better still. The way back has just lost.
        self._up_at = now + is_down * _PATIENCE_UP * step_seconds
        self._down_in = 0 if is_down else self._wait_to_go_down(step_seconds)

    def _judge(self, trial: _Trial, seconds: float, now: float) -> None:
        is_down = trial.rung < self.rung
        slowness = fmean(trial.slowness) * (_GAIN if is_down else 1)
        if len(trial.slowness) >= self._steps and slowness < 1:
            self.move(trial.rung, now, seconds)
        elif len(trial.slowness) >= self._steps or slowness > _GAIN:
            loss = seconds * len(trial.slowness) * max(1 - 1 / slowness, 1 / 8)
            self._trial, self._slow_steps = None, 0
            if is_down and trial.rung > 0 and slowness < _SLOWDOWN:
                self._drop += 1  # while any thread shares a core, one fewer changes little
            elif is_down:
                self._usual.clear()  # if the machine is slower, threads are not the cause
                self._drop, self._down_in = 1, self._wait_to_go_down(loss)
            else:
                self._up_at = now + _PATIENCE_UP * loss

    def _wait_to_go_down(self, loss: float) -> float:
        return _PATIENCE_DOWN * loss if self._explores else math.inf


class ThreadCounts:
    """A prompt's step is too long to spend on a try without a reason, so prompts take their cue from replies too."""

    def __init__(self, most: int) -> None:
        self._replies = ThreadCount(most, steps=4, explores=True)
        self._prompts = ThreadCount(most, steps=1, explores=False)

    def choose(self, size: int, now: float) -> int:
        return self._of(size).choose(size, now)

    def record(self, size: int, depth: int, threads: int, seconds: float, now: float) -> None:
        before = self._replies.rung
        self._of(size).record(size, depth, threads, seconds, now)
        if self._replies.rung < min(before, self._prompts.rung):
            self._prompts.try_fewer()
        elif self._replies.rung > max(before, self._prompts.rung):
            self._prompts.move(self._replies.rung, now)

    def _of(self, size: int) -> ThreadCount:
        return self._replies if size <= _LARGEST_REPLY_STEP else self._prompts


def _filed(size: int) -> int:
    """Steps under one number cost about the same for each token."""
    return size if size <= 16 else round(2 ** (round(2 * math.log2(size)) / 2))
