"""Hands out slots that already hold as much of a prompt as any slot or store has."""

from collections.abc import Sequence

from llamaserve.scheduler.backend import Backend
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.caching.snapshots import RamStore, Snapshot, SnapshotStore, Stored
from llamaserve.scheduler.tokens import Tokens

WORTH_KEEPING = 32  # fewer tokens are read again sooner than saved, restored or waited for
_LONG_READ = 256
_COPIES_A_READ = 32  # restoring this many tokens takes no longer than reading one


class PrefixCache:
    def __init__(self, backend: Backend, stores: Sequence[SnapshotStore], checkpoints: int) -> None:
        self._backend = backend
        self._stores = stores  # fastest first
        self._slots = [Slot(backend, index, checkpoints) for index in range(backend.slots)]
        self._idle = list(self._slots)  # least recently used first

    @property
    def has_free_slot(self) -> bool:
        return bool(self._idle)

    def reusable(self, tokens: Tokens) -> int:
        return max(self._best_slot(tokens)[0], self._best_stored(tokens)[0])

    def reach(self, slot: Slot, tokens: Tokens) -> int:
        """How many of `tokens` the slot can be wound back to."""
        common = tokens.common_prefix(slot.tokens)
        return common if common and slot.can_truncate(common) else self._stored_reach(slot, tokens)

    def longest_seen(self, tokens: Tokens) -> int:
        """The longest prefix that they share with an earlier conversation, whether or not it can be reused."""
        known: list[Stored] = [*self._slots, *(entry for store in self._stores for entry in store.near(tokens))]
        return max(tokens.common_prefix(entry.tokens) for entry in known)

    def slot_of(self, job: int) -> Slot | None:
        """The idle slot that still ends with this job's reply."""
        return next((slot for slot in self._idle if slot.last_job == job), None)

    def keep_if_there_is_room(self, slot: Slot) -> bool:
        """Copies the slot to RAM, unless that would cost another conversation its place there."""
        ram = self._stores[0]
        if has_room := isinstance(ram, RamStore) and self._size(slot) <= ram.free:
            ram.put(slot.snapshot())
        return has_room

    def acquire(self, tokens: Tokens) -> Slot | None:
        """A slot that holds a prefix of `tokens`, or None while busy slots leave no room to restore one."""
        live_length, source = self._best_slot(tokens)
        stored_length, store, entry = self._best_stored(tokens)
        snapshot = None
        if store and entry and stored_length - live_length >= max(WORTH_KEEPING, len(entry.tokens) // _COPIES_A_READ):
            snapshot = store.load(entry)
        slot = self._restored(snapshot, stored_length) if snapshot else self._derived(source, live_length)
        if slot:
            is_alone = len(self._idle) == len(self._slots)
            self._idle.remove(slot)
            slot.rewind(tokens.common_prefix(slot.tokens))
            slot.tokens.adapters = tokens.adapters
            slot.wanted_checkpoints.clear()
            slot.last_job = None
            if is_alone and self._idle and len(tokens) - len(slot.tokens) > _LONG_READ:
                # This spares the next request the wait. It goes unnoticed beside a long read, but would pause a stream.
                self._keep(self._spare_slot())
        return slot

    def release(self, slot: Slot) -> None:
        self._idle.append(slot)

    def evict_one(self) -> bool:
        """Frees the cells of the least recently used idle slot, if any has some."""
        slot = next((slot for slot in self._idle if slot.tokens), None)
        if slot:
            self._evict(slot)
        return slot is not None

    def keep_all(self) -> None:
        for slot in self._slots:
            self._keep(slot)

    def _derived(self, source: Slot, length: int) -> Slot:
        if source in self._idle and length and length + WORTH_KEEPING >= source.prompt_length:
            return source  # the same conversation goes on, and at most its last reply is lost
        slot = self._spare_slot()
        if slot is source:
            self._keep(slot)
        else:
            self._evict(slot)
            if length >= (1 if self._backend.keeps_all else WORTH_KEEPING):
                slot.share(source, length)
        return slot

    def _restored(self, snapshot: Snapshot, wanted: int) -> Slot | None:
        slot = self._spare_slot()
        self._evict(slot)
        while not slot.restore(snapshot):
            if not self.evict_one():
                # Where most of it is wanted, reading it again would not fit either.
                must_wait = len(self._idle) < len(self._slots) and wanted + WORTH_KEEPING > len(snapshot.tokens)
                return None if must_wait else slot
        return slot

    def _spare_slot(self) -> Slot:
        return next((slot for slot in self._idle if not slot.tokens), self._idle[0])

    def _evict(self, slot: Slot) -> None:
        self._keep(slot)
        slot.rewind(0)
        slot.last_job = None

    def _keep(self, slot: Slot) -> None:
        if len(slot.tokens) < WORTH_KEEPING:
            return
        size = self._size(slot)
        lacking = [store for store in self._stores if size <= store.capacity and not self._covers(store, slot.tokens)]
        if lacking:
            snapshot = slot.snapshot()
            for store in lacking:
                store.put(snapshot)

    def _size(self, slot: Slot) -> int:
        return self._backend.state_size(slot.index) + sum(map(len, slot.checkpoints.values()))

    def _covers(self, store: SnapshotStore, tokens: Tokens) -> bool:
        return any(self._stored_reach(entry, tokens) > len(tokens) - WORTH_KEEPING for entry in store.near(tokens))

    def _best_slot(self, tokens: Tokens) -> tuple[int, Slot]:
        # Idle slots come first, because on a tie one of them can be taken as it is.
        return max(
            ((self.reach(slot, tokens), slot) for slot in (*self._idle, *self._slots)), key=lambda found: found[0]
        )

    def _best_stored(self, tokens: Tokens) -> tuple[int, SnapshotStore | None, Stored | None]:
        found = (
            (self._stored_reach(entry, tokens), store, entry) for store in self._stores for entry in store.near(tokens)
        )
        return max(found, key=lambda found: found[0], default=(0, None, None))

    def _stored_reach(self, entry: Stored, tokens: Tokens) -> int:
        common = tokens.common_prefix(entry.tokens)
        if self._backend.keeps_all or common == len(entry.tokens):
            return common
        return max((point for point in entry.checkpoints if point <= common), default=0)
