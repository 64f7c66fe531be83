"""A step runs under one set of adapters, and a change of set costs time. So the sets take turns of several steps."""

from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.tokens import AdapterSet

_TURN_STEPS, _TURN_SECONDS = 16, 1.0  # whichever comes first


class AdapterTurns:
    def __init__(self) -> None:
        self._queue: list[AdapterSet] = []  # the first has the turn
        self._steps, self._seconds = 0, 0.0

    def whose_turn(self, running: list[Sequence]) -> list[Sequence]:
        wanted, before = dict.fromkeys(sequence.tokens.adapters for sequence in running), self._queue[:1]
        if len(wanted) == 1:
            self._queue, self._steps, self._seconds = list(wanted), 0, 0
            return running
        queue = [each for each in dict.fromkeys([*self._queue, *wanted]) if each in wanted]
        if queue[:1] == before and (self._steps >= _TURN_STEPS or self._seconds >= _TURN_SECONDS):
            queue.append(queue.pop(0))
        if queue[:1] != before:
            self._steps, self._seconds = 0, 0
        self._queue = queue
        return [sequence for sequence in running if sequence.tokens.adapters == queue[0]]

    def record(self, seconds: float) -> None:
        self._steps, self._seconds = self._steps + 1, self._seconds + seconds
