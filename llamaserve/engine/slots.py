"""One conversation in the model's memory."""

from collections.abc import Container

from llamaserve.engine.backend import Backend, State
from llamaserve.engine.snapshots import Snapshot
from llamaserve.engine.tokens import Media, Tokens

_SAME_BOUNDARY = 4  # a turn's closer and the next one's opener lie this close
_SHORT_RUN = 32


class Slot:
    """`tokens` always names exactly what the backend holds for this slot."""

    def __init__(self, backend: Backend, index: int, most_checkpoints: int) -> None:
        self._backend = backend
        self._most_checkpoints = most_checkpoints
        self.index = index
        self.tokens = Tokens()
        self.checkpoints: dict[int, State] = {}
        self.wanted_checkpoints: set[int] = set()
        self.prompt_length = 0

    def want_checkpoint(self, length: int) -> None:
        if not self._backend.keeps_all and length >= len(self.tokens):
            self.wanted_checkpoints.add(length)
            self.extend([])

    def want_turn_checkpoints(self, prompt: Tokens, markers: Container[int]) -> None:
        if not self._backend.keeps_all:
            for length in _turn_boundaries(prompt.ids, markers):
                self.want_checkpoint(prompt.boundary(length))
            if prompt.media and prompt.media[-1].end < len(prompt):  # for another question on the same picture
                self.want_checkpoint(prompt.media[-1].end)

    def extend(self, tokens: list[int], media: Media | None = None) -> None:
        """Notes tokens that the backend has just read."""
        self.tokens.extend(tokens, media)
        if (length := len(self.tokens)) in self.wanted_checkpoints:
            self.wanted_checkpoints.remove(length)
            if length not in self.checkpoints:
                self._checkpoint()

    def can_truncate(self, length: int) -> bool:
        return self._backend.can_truncate(self.index, self.tokens.position(length))

    def rewind(self, length: int) -> None:
        """Goes back to `length` tokens, or to the nearest earlier point that the model can return to."""
        if length >= len(self.tokens):
            return
        if length and not self.can_truncate(length):
            length = max((point for point in self.checkpoints if point <= length), default=0)
            if length and not self._backend.restore(self.index, self.checkpoints[length], partial=True):
                length = 0
        self._backend.truncate(self.index, self.tokens.position(length))
        self.tokens = self.tokens.prefix(length)
        self.checkpoints = {point: state for point, state in self.checkpoints.items() if point <= length}

    def share(self, source: "Slot", length: int) -> None:
        self._backend.share(source.index, self.index, source.tokens.position(length))
        self.tokens = source.tokens.prefix(length)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.tokens.copy(), self._backend.save(self.index), dict(self.checkpoints))

    def restore(self, snapshot: Snapshot) -> bool:
        if restored := self._backend.restore(self.index, snapshot.state):
            self.tokens, self.checkpoints = snapshot.tokens.copy(), dict(snapshot.checkpoints)
        return restored

    def _checkpoint(self) -> None:
        self.checkpoints[len(self.tokens)] = self._backend.save(self.index, partial=True)
        while len(self.checkpoints) > self._most_checkpoints:
            # The first, after the system prompt, serves new chats. The last serves this one, and matters more.
            del self.checkpoints[sorted(self.checkpoints)[1 if self._most_checkpoints > 1 else 0]]


def _turn_boundaries(prompt: list[int], markers: Container[int]) -> set[int]:
    """Where later requests are likely to diverge: after the first turn, and around the last one."""
    boundaries: list[int] = []
    for length, token in enumerate(prompt[:-1], start=1):
        if token in markers and length > (boundaries[-1] if boundaries else 0) + _SAME_BOUNDARY:
            boundaries.append(length)
    if len(prompt) - max(boundaries, default=0) > _SHORT_RUN:
        boundaries.append(len(prompt) - _SAME_BOUNDARY)
    return {*boundaries[:1], *boundaries[-2:]}
