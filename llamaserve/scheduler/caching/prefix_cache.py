"""Hands out slots that already hold the longest cached prefix of a prompt, from the KV cache, RAM or disk."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from llamaserve.scheduler.backend import Backend
from llamaserve.scheduler.caching.checkpoints import Preamble
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.caching.snapshots import RamStore, Snapshot, SnapshotStore, StoreEntry
from llamaserve.scheduler.tokens import Tokens

# These count tokens, and were chosen by hand.
MIN_WORTH_CACHING = 32  # fewer are prefilled again sooner than they are saved, restored or waited for
_LONG_PREFILL = 256
_RESTORED_PER_PREFILLED = 32  # restoring this many takes no longer than prefilling one
_NEEDED_CHECKPOINTS = 3  # of a conversation: for a new chat, for a retry and for its next turn


class PrefixCache:
    """Owns the slots. An idle one keeps its tokens until its cells are needed, and is then saved to the stores."""

    def __init__(self, backend: Backend, stores: Sequence[SnapshotStore], checkpoints: int) -> None:
        """The memory plan has room for `checkpoints` in each slot. A slot may use what the others leave of that."""
        self._backend = backend
        self._checkpoints = checkpoints
        self._stores = stores  # fastest first
        self._slots = [Slot(backend, index, checkpoints, self._fit_checkpoints) for index in range(backend.slots)]
        self._idle = list(self._slots)  # least recently used first

    @property
    def has_free_slot(self) -> bool:
        return bool(self._idle)

    def reusable_prefix(self, tokens: Tokens) -> int:
        """Returns how many of the tokens the best slot or store could supply without a prefill."""
        return max(self._best_slot(tokens)[0], self._best_stored(tokens)[0])

    def reusable_in_slot(self, slot: Slot, tokens: Tokens) -> int:
        """Returns the longest prefix of the tokens that the slot can be rewound to."""
        common = tokens.common_prefix(slot.tokens)
        return common if common and slot.can_truncate(common) else self._reusable_in_entry(slot, tokens)

    def longest_common_prefix(self, tokens: Tokens) -> int:
        """Returns the most tokens that these share with an earlier conversation, whether or not they can be reused."""
        known: list[Slot | StoreEntry] = [
            *self._slots,
            *(entry for store in self._stores for entry in store.near(tokens)),
        ]
        return max(tokens.common_prefix(entry.tokens) for entry in known)

    def idle_slot_of(self, job: int) -> Slot | None:
        """Returns the idle slot that still ends with this job's reply."""
        return next((slot for slot in self._idle if slot.last_job == job), None)

    def acquire(self, tokens: Tokens, preamble: Preamble) -> Slot | None:
        """Returns a slot that holds a prefix of the tokens, or None while busy slots leave no cells to restore one."""
        live_length, source = self._best_slot(tokens)
        stored_length, store, entry = self._best_stored(tokens)
        snapshot = None
        if store and entry:
            restore_cost = max(MIN_WORTH_CACHING, len(entry.tokens) // _RESTORED_PER_PREFILLED)
            if stored_length - live_length >= restore_cost:
                snapshot = store.load(entry)
        slot = self._restore(snapshot, stored_length) if snapshot else self._reuse_or_fork(source, live_length)
        if slot is None:
            return None
        self._idle.remove(slot)
        slot.rewind(tokens.common_prefix(slot.tokens))
        slot.tokens.adapters = tokens.adapters
        slot.requested_checkpoints.clear()
        slot.last_job = None
        slot.preamble = preamble
        slot.limit_turn_checkpoints(self._checkpoints)
        self._fit_checkpoints()
        # Saves the next slot to be evicted now, so that the next request need not wait for that. The time goes
        # unnoticed before a long prefill, but it would stall any other sequence.
        is_alone = len(self._idle) == len(self._slots) - 1
        if is_alone and self._idle and len(tokens) - len(slot.tokens) > _LONG_PREFILL:
            self._save(self._next_victim())
        return slot

    def release(self, slot: Slot) -> None:
        self._idle.append(slot)

    def evict_one(self) -> bool:
        """Frees the cells of the least recently used idle slot that has any, and returns whether there was one."""
        slot = next((slot for slot in self._idle if slot.tokens), None)
        if slot:
            self._evict(slot)
        return slot is not None

    def save_to_ram_if_it_fits(self, slot: Slot) -> bool:
        """Copies the slot to RAM and returns True, unless that would push another conversation out."""
        ram = self._stores[0]
        if not isinstance(ram, RamStore) or self._snapshot_size(slot) > ram.free:
            return False
        ram.put(slot.snapshot())
        return True

    def save_all(self) -> None:
        for slot in self._slots:
            self._save(slot)

    def conversations(self) -> Iterator[tuple[int, Callable[[], Snapshot | None]]]:
        """Yields the bytes of each cached conversation, the latest first, with a function that copies it out.

        One that only begins a later one is left out.
        """
        found: list[tuple[Tokens, int, Callable[[], Snapshot | None]]] = []
        for slot in reversed(self._by_last_use()):
            found.append((slot.tokens, self._snapshot_size(slot), slot.snapshot))
        for store in self._stores:
            found += [(each.tokens, each.size, partial(store.load, each)) for each in reversed([*store.near(Tokens())])]
        for index, (tokens, size, copy) in enumerate(found):
            if len(tokens) >= MIN_WORTH_CACHING and not any(later.starts_with(tokens) for later, *_ in found[:index]):
                yield size, copy

    def _by_last_use(self) -> list[Slot]:
        return list(dict.fromkeys([*self._idle, *self._slots]))

    def _fit_checkpoints(self) -> None:
        """Drops checkpoints until all slots' together fit the plan. Slots that share one count it once."""

        def are_too_many() -> bool:
            distinct = {id(state) for slot in self._slots for state in slot.checkpoints.values()}
            return len(distinct) > self._checkpoints * len(self._slots)

        for slot in self._idle:
            if are_too_many():
                slot.limit_turn_checkpoints(_NEEDED_CHECKPOINTS)
        for slot in self._by_last_use():
            while are_too_many() and slot.drop_preamble_checkpoint():
                pass

    def _reuse_or_fork(self, source: Slot, length: int) -> Slot:
        """Returns `source` itself, or else another slot that shares its first `length` tokens."""
        if source in self._idle and length and length + MIN_WORTH_CACHING >= source.prompt_length:
            return source  # the same conversation goes on, and at most its last reply is lost
        slot = self._next_victim()
        if slot is source:
            self._save(slot)
        else:
            self._evict(slot)
            if length >= (1 if self._backend.has_full_attention else MIN_WORTH_CACHING):
                slot.share(source, length)
        return slot

    def _restore(self, snapshot: Snapshot, n_wanted: int) -> Slot | None:
        """Returns a slot with the snapshot in it. If that can't fit, returns an empty slot, or None to say "wait"."""
        slot = self._next_victim()
        self._evict(slot)
        while not slot.restore(snapshot):
            if not self.evict_one():
                # Where most of the snapshot is wanted, a prefill would not fit either.
                is_any_busy = len(self._idle) < len(self._slots)
                return None if is_any_busy and n_wanted + MIN_WORTH_CACHING > len(snapshot.tokens) else slot
        return slot

    def _next_victim(self) -> Slot:
        """Returns an empty idle slot, or else the least recently used one."""
        return next((slot for slot in self._idle if not slot.tokens), self._idle[0])

    def _evict(self, slot: Slot) -> None:
        self._save(slot)
        slot.rewind(0)
        slot.last_job = None

    def _save(self, slot: Slot) -> None:
        """Copies the slot to each store that is large enough and does not have nearly all of it already."""
        if len(slot.tokens) < MIN_WORTH_CACHING:
            return
        size = self._snapshot_size(slot)
        lacking = [store for store in self._stores if size <= store.capacity and not self._covers(store, slot.tokens)]
        if lacking:
            snapshot = slot.snapshot()
            for store in lacking:
                store.put(snapshot)

    def _snapshot_size(self, slot: Slot) -> int:
        return self._backend.state_size(slot.index) + sum(map(len, slot.checkpoints.values()))

    def _covers(self, store: SnapshotStore, tokens: Tokens) -> bool:
        nearly_all = len(tokens) - MIN_WORTH_CACHING
        return any(self._reusable_in_entry(entry, tokens) > nearly_all for entry in store.near(tokens))

    def _best_slot(self, tokens: Tokens) -> tuple[int, Slot]:
        """Returns the longest reusable prefix in any slot, and that slot. An idle one needs no fork, so wins a tie."""
        found = ((self.reusable_in_slot(slot, tokens), slot) for slot in (*self._idle, *self._slots))
        return max(found, key=lambda pair: pair[0])

    def _best_stored(self, tokens: Tokens) -> tuple[int, SnapshotStore | None, StoreEntry | None]:
        """Returns the longest reusable prefix in any store, and where it is."""
        entries = ((store, entry) for store in self._stores for entry in store.near(tokens))
        # An earlier load may have had a longer context.
        fitting = ((store, entry) for store, entry in entries if entry.length <= self._backend.context)
        found = ((self._reusable_in_entry(entry, tokens), store, entry) for store, entry in fitting)
        return max(found, key=lambda triple: triple[0], default=(0, None, None))

    def _reusable_in_entry(self, entry: Slot | StoreEntry, tokens: Tokens) -> int:
        """Returns the common prefix, or the last checkpoint within it if the model can't truncate to it."""
        common = tokens.common_prefix(entry.tokens)
        if self._backend.has_full_attention or common == len(entry.tokens):
            return common
        return max((length for length in entry.checkpoints if length <= common), default=0)
