"""One conversation in the KV cache."""

from collections.abc import Callable

from llamaserve.scheduler.backend import Backend, State
from llamaserve.scheduler.caching.checkpoints import Preamble, closest_after_another, least_useful
from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import Media, Tokens


class Slot:
    """One of the backend's sequence ids. `tokens` always names exactly what the backend holds for it."""

    def __init__(
        self, backend: Backend, index: int, max_checkpoints: int, on_checkpoint: Callable[[], None] = lambda: None
    ) -> None:
        """`max_checkpoints` does not count those inside the preamble. `on_checkpoint` is there to bound them."""
        self._on_checkpoint = on_checkpoint
        self._backend = backend
        self._max_checkpoints = max_checkpoints
        self.index = index
        self.tokens = Tokens()
        self.checkpoints: dict[int, State] = {}  # partial states, by the length that they lead back to
        self.requested_checkpoints: set[int] = set()
        self.prompt_length = 0  # of the latest sequence that ran here
        self.preamble = Preamble()  # likewise
        self.last_job: int | None = None  # whose reply it ends with

    def request_checkpoint(self, length: int) -> None:
        """Has a checkpoint saved when the slot is `length` long, if the model needs one to go back there."""
        if not self._backend.has_full_attention and length >= len(self.tokens):
            self.requested_checkpoints.add(length)
            self._save_checkpoint_if_due()

    def extend(self, tokens: list[int], media: Media | None = None) -> None:
        """Notes tokens that the backend has just decoded."""
        self.tokens.extend(tokens, media)
        self._save_checkpoint_if_due()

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
        """Takes back the last step, of `count` tokens, on a recurrent model."""
        self.tokens = self.tokens.prefix(len(self.tokens) - count)
        self._backend.undo_step(self.index, self.tokens.position(len(self.tokens)))

    def share(self, source: "Slot", length: int) -> None:
        """Gives this empty slot the first `length` tokens of `source`, or as many as it can, without copying cells."""
        backend, state = self._backend, source.checkpoints.get(length)
        # With neither full attention nor a checkpoint there, it must share all of the source and then rewind.
        n_shared = length if state is not None or backend.has_full_attention else len(source.tokens)
        if source.tokens.boundary(n_shared) < n_shared:
            return  # the source is in the middle of a picture
        backend.share(source.index, self.index, source.tokens.position(n_shared))
        if not backend.has_full_attention:
            state = backend.save(source.index, partial=True) if state is None else state
            if not backend.restore(self.index, state, partial=True):
                return
        self.tokens = source.tokens.prefix(n_shared)
        self.checkpoints = {point: state for point, state in source.checkpoints.items() if point <= n_shared}
        self.rewind(length)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.tokens.copy(), self._backend.save(self.index), dict(self.checkpoints))

    def restore(self, snapshot: Snapshot) -> bool:
        """Loads a snapshot into this empty slot, and returns whether the KV cache had the cells for it."""
        restored = self._backend.restore(self.index, snapshot.state)
        if restored:
            self.tokens, self.checkpoints = snapshot.tokens.copy(), dict(snapshot.checkpoints)
        return restored

    def limit_turn_checkpoints(self, most: int) -> None:
        """Keeps at most so many of the checkpoints from the preamble's end on."""
        lengths = sorted(length for length in self.checkpoints if not self.preamble.is_inside(length))
        while len(lengths) > most:
            length = least_useful(lengths)
            lengths.remove(length)
            del self.checkpoints[length]

    def drop_preamble_checkpoint(self) -> bool:
        """Drops the least useful checkpoint inside the preamble, and returns whether there was one."""
        lengths = sorted(filter(self.preamble.is_inside, self.checkpoints))
        if lengths:
            del self.checkpoints[closest_after_another(lengths)]
        return bool(lengths)

    def _save_checkpoint_if_due(self) -> None:
        length = len(self.tokens)
        if length not in self.requested_checkpoints:
            return
        self.requested_checkpoints.remove(length)
        if length not in self.checkpoints:
            self.checkpoints[length] = self._backend.save(self.index, partial=True)
        self.limit_turn_checkpoints(self._max_checkpoints)
        self._on_checkpoint()
