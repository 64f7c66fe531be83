"""Conversations that have left the model's memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from llamaserve.scheduler.backend import State
from llamaserve.scheduler.tokens import Tokens


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: Tokens
    state: State
    checkpoints: dict[int, State]  # partial states, by the length they lead back to

    @property
    def size(self) -> int:
        return len(self.state) + sum(map(len, self.checkpoints.values()))


class Stored(Protocol):
    """Enough of a snapshot to tell whether it is worth loading."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def checkpoints(self) -> Iterable[int]: ...


class SnapshotStore(Protocol):
    capacity: int

    def near(self, tokens: Tokens) -> Iterable[Stored]:
        """At least the entries that have the most in common with `tokens`."""

    def load(self, entry: Stored) -> Snapshot | None:
        """None when the entry turns out to be unreadable."""

    def put(self, snapshot: Snapshot) -> None: ...


class RamStore:
    """Drops the least recently used snapshots beyond `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._snapshots: list[Snapshot] = []

    @property
    def free(self) -> int:
        return self.capacity - sum(kept.size for kept in self._snapshots)

    def near(self, tokens: Tokens) -> Iterable[Stored]:
        return self._snapshots

    def load(self, entry: Stored) -> Snapshot:
        assert isinstance(entry, Snapshot)
        self._snapshots = [*(kept for kept in self._snapshots if kept is not entry), entry]
        return entry

    def put(self, snapshot: Snapshot) -> None:
        self._snapshots = [
            *(kept for kept in self._snapshots if not snapshot.tokens.starts_with(kept.tokens)),
            snapshot,
        ]
        excess = -self.free
        while excess > 0:
            excess -= self._snapshots.pop(0).size
