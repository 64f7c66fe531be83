"""How far a running request has come, for `llamaserve ps` and for the log of a long prefill."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from llamaserve.core.jobs import Output
from llamaserve.core.text import one_line
from llamaserve.core.units import format_duration

log = logging.getLogger(__name__)

# These were chosen by hand.
LOG_SECONDS = 10  # between two lines about one prefill
_RECENT_STEPS = 8  # a token's cost grows with the depth, so only the latest steps tell the time left

State = Literal["waiting", "reading", "writing"]


class RequestProgress:
    def __init__(self, model: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.model = model
        self.state: State = "waiting"  # for its model to load, or for a slot
        self.prompt_tokens = self.cached_tokens = self.read_tokens = self.reply_tokens = 0
        self._clock = clock
        self._began = self._logged = clock()
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)  # a time, and the tokens read by then

    @property
    def seconds(self) -> float:
        return self._clock() - self._began

    @property
    def seconds_left(self) -> float | None:
        """An estimate of what remains of the prefill, once that has run for a step."""
        if self.state != "reading" or self._recent[-1][1] <= self._recent[0][1]:
            return None
        (start, first), (end, last) = self._recent[0], self._recent[-1]
        return (self.prompt_tokens - last) * (end - start) / (last - first)

    def record(self, output: Output) -> None:
        """Follows the request's first reply, and now and then logs a prefill that is still going on."""
        if output.choice:
            return
        progress = output.progress
        if output.reply_tokens or not progress:
            self.state, self.read_tokens, self.reply_tokens = "writing", self.prompt_tokens, output.reply_tokens
            return
        now = self._clock()
        if self.state == "waiting":
            self.state, self._logged = "reading", now
        self.prompt_tokens, self.cached_tokens = progress.usage.prompt_tokens, progress.usage.cached_tokens
        self.read_tokens = progress.read
        self._recent.append((now, progress.read))
        if now - self._logged >= LOG_SECONDS and self.seconds_left is not None:
            self._logged = now
            counts = f"{self.read_tokens} of {self.prompt_tokens} prompt tokens ({self.cached_tokens} cached)"
            log.info("%s: read %s, about %s left", one_line(self.model), counts, format_duration(self.seconds_left))
