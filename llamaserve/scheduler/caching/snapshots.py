"""Conversations that were copied out of the KV cache, and the stores that keep them."""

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
    def length(self) -> int:
        return len(self.tokens)

    @property
    def size(self) -> int:
        return len(self.state) + sum(map(len, self.checkpoints.values()))


class StoreEntry(Protocol):
    """As much of a snapshot as is needed to tell whether it is worth loading."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def checkpoints(self) -> Iterable[int]: ...

    @property
    def length(self) -> int: ...

    @property
    def size(self) -> int: ...


class SnapshotStore(Protocol):
    capacity: int

    def near(self, tokens: Tokens) -> Iterable[StoreEntry]:
        """Returns at least the entries that have the most in common with `tokens`."""

    def load(self, entry: StoreEntry) -> Snapshot | None:
        """Returns the snapshot, or None if the entry turns out to be unreadable."""

    def put(self, snapshot: Snapshot) -> None: ...


class RamStore:
    """Keeps snapshots in RAM, and drops the least recently used beyond `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._snapshots: list[Snapshot] = []

    @property
    def free(self) -> int:
        return self.capacity - sum(kept.size for kept in self._snapshots)

    def near(self, tokens: Tokens) -> Iterable[StoreEntry]:
        return self._snapshots

    def load(self, entry: StoreEntry) -> Snapshot:
        assert isinstance(entry, Snapshot)
        self._snapshots = [kept for kept in self._snapshots if kept is not entry] + [entry]
        return entry

    def put(self, snapshot: Snapshot) -> None:
        """Adds a snapshot, which replaces those that are a prefix of it."""
        self._snapshots = [kept for kept in self._snapshots if not snapshot.tokens.starts_with(kept.tokens)]
        self._snapshots.append(snapshot)
        excess = -self.free
        while excess > 0:
            excess -= self._snapshots.pop(0).size
