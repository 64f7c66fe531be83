"""One conversation in the model's memory."""

from llamaserve.scheduler.backend import Backend, State
from llamaserve.scheduler.caching.checkpoints import least_useful
from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import Media, Tokens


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
        self.last_job: int | None = None  # whose reply it ends with

    def want_checkpoint(self, length: int) -> None:
        if not self._backend.keeps_all and length >= len(self.tokens):
            self.wanted_checkpoints.add(length)
            self.extend([])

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

    def undo_step(self, count: int) -> None:
        """Takes back the last step, of `count` tokens, on a model that can't go back by itself."""
        self.tokens = self.tokens.prefix(len(self.tokens) - count)
        self._backend.undo_step(self.index, self.tokens.position(len(self.tokens)))

    def share(self, source: "Slot", length: int) -> None:
        """Takes the first `length` tokens of `source`, without a copy of their cells. This slot is empty."""
        backend, state = self._backend, source.checkpoints.get(length)
        held = length if state is not None or backend.keeps_all else len(source.tokens)
        if source.tokens.boundary(held) < held:
            return  # it is in the middle of a picture
        backend.share(source.index, self.index, source.tokens.position(held))
        if not backend.keeps_all:
            state = backend.save(source.index, partial=True) if state is None else state
            if not backend.restore(self.index, state, partial=True):
                return
        self.tokens = source.tokens.prefix(held)
        self.checkpoints = {point: state for point, state in source.checkpoints.items() if point <= held}
        self.rewind(length)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.tokens.copy(), self._backend.save(self.index), dict(self.checkpoints))

    def restore(self, snapshot: Snapshot) -> bool:
        if restored := self._backend.restore(self.index, snapshot.state):
            self.tokens, self.checkpoints = snapshot.tokens.copy(), dict(snapshot.checkpoints)
        return restored

    def _checkpoint(self) -> None:
        self.checkpoints[len(self.tokens)] = self._backend.save(self.index, partial=True)
        while len(self.checkpoints) > self._most_checkpoints:
            del self.checkpoints[least_useful(sorted(self.checkpoints))]
