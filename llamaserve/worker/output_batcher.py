"""Carries outputs to the front. Waking it costs the engine a core for a moment, so quick steps travel together."""

import time
from collections.abc import Callable

from llamaserve.core.jobs import Output
from llamaserve.core.wire import Step

_SECONDS_BETWEEN = 0.05  # still smooth to a reader


class OutputBatcher:
    def __init__(self, send: Callable[[Step], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._send = send
        self._clock = clock
        self._held: list[Output] = []
        self._due = 0.0

    def add(self, outputs: list[Output]) -> None:
        self._held += outputs
        is_urgent = any(output.finish or output.error for output in outputs)
        if self._held and (is_urgent or self._clock() >= self._due):
            self._send(Step(self._held))
            self._held, self._due = [], self._clock() + _SECONDS_BETWEEN
