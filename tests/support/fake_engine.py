"""A model for scheduler tests. It samples from what its memory really holds, and refuses what llama.cpp would."""

import itertools
import math
import pickle
import random
import zlib

from llamaserve.core.model.plan import CHECKPOINTS
from llamaserve.scheduler.caching.prefix_cache import PrefixCache
from llamaserve.scheduler.caching.snapshots import RamStore
from llamaserve.scheduler.scheduler import Scheduler
from llamaserve.scheduler.sequence import Sequence
from llamaserve.scheduler.speculation.lookup import LookupDrafter
from llamaserve.scheduler.speculation.model_drafter import ModelDrafter
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.scheduler.tokens import Tokens

MARKER = 0
LETTERS = range(97, 103)


class FakeBackend:
    """`memory` is "plain", "window" or "recurrent"."""

    max_logits = 64
    save_seconds = 0.0005

    def __init__(self, memory="plain", context=4096, slots=4, max_batch=64, cost=lambda size: 0.01 + size / 2000):
        self.context, self.slots, self.max_batch, self.cost = context, slots, max_batch, cost
        self.max_rollback, self.has_full_attention = 0 if memory == "recurrent" else max_batch, memory == "plain"
        self.cells = [[] for _ in range(slots)]  # (identity, token)
        self.floor = [0] * slots  # the shortest length that a slot can be cut to
        self.steps = []
        self.saves = 0  # of whole states
        self.seconds = 0
        self._undo = {}
        self._identities = itertools.count()

    def decode(self, spans):
        size = sum(len(span.tokens) for span in spans)
        assert 0 < size <= self.max_batch and sum(span.n_logits for span in spans) <= self.max_logits
        if size > self._free():
            return None
        self.rows = []
        for span in spans:
            cells = self.cells[span.slot]
            assert span.start == len(cells) >= self.floor[span.slot]
            cells += self._new_cells(span.tokens)
            held = [token for _, token in cells]
            self.rows += [held[: len(held) - back] for back in reversed(range(span.n_logits))]
            if not self.has_full_attention:
                self.floor[span.slot] = max(span.start, len(cells) - self.max_rollback)
        self.steps.append(spans)
        self.seconds += self.cost(size)
        return self.cost(size)

    def use_adapters(self, adapters):
        self.adapters = adapters

    @property
    def tokens_decoded(self):
        return sum(len(span.tokens) for spans in self.steps for span in spans)

    def can_truncate(self, slot, length):
        return self.max_rollback > 0 and length >= self.floor[slot]

    def truncate(self, slot, length):
        assert length == 0 or length >= self.floor[slot]
        del self.cells[slot][length:]
        self.floor[slot] = min(self.floor[slot], length)

    def share(self, source, target, length):
        assert not self.cells[target]
        self.cells[target] = self.cells[source][:length]
        self.floor[target] = 0 if self.has_full_attention else math.inf  # until a partial state is restored

    def save_before_drafts(self, slot):
        self._undo[slot] = self.save(slot, partial=True)
        self.seconds += self.save_seconds
        return self.save_seconds

    def undo_step(self, slot, length):
        self.restore(slot, self._undo.pop(slot), partial=True)
        self.truncate(slot, length)
        self.seconds += self.save_seconds

    def state_size(self, slot):
        return len(self.save(slot, partial=True))

    def save(self, slot, *, partial=False):
        self.saves += not partial
        return pickle.dumps([token for _, token in self.cells[slot]])

    def restore(self, slot, state, *, partial=False):
        tokens = pickle.loads(state)
        if partial:
            assert [token for _, token in self.cells[slot][: len(tokens)]] == tokens
        else:
            self.truncate(slot, 0)
            if len(tokens) > self._free():
                return False
            self.cells[slot] = self._new_cells(tokens)
        self.floor[slot] = 0 if self.has_full_attention else len(tokens)
        return True

    def _new_cells(self, tokens):
        return [(next(self._identities), token) for token in tokens]

    def _free(self):
        return self.context - len({identity for cells in self.cells for identity, _ in cells})


class FakeSampler:
    """Mostly counts through the letters, which drafts can guess; sometimes jumps, by a hash of the whole context."""

    is_complete = in_call = False

    def __init__(self, backend, seed, surprise):
        self._backend, self._rng, self._surprise = backend, random.Random(seed), surprise

    def forced_token(self):
        return None

    def forced_text(self):
        return ""

    def count_allowed(self, tokens):
        return len(tokens)

    def sample(self, row, forced):
        held = self._backend.rows[row]
        jump = zlib.crc32(bytes(held)) if self._rng.random() < self._surprise else held[-1]
        return LETTERS[jump % len(LETTERS)], None


class FakeTokenizer:
    def piece(self, token):
        return bytes([token])

    def is_control(self, token):
        return token == MARKER


class FakeEngine:
    def __init__(
        self, backend, store_bytes=10**6, speculate=True, surprise=0.15, drafter=None, source=None, always=False
    ):
        self.backend, self.speculate, self.surprise = backend, speculate, surprise
        costs = StepCosts()
        for size in (1, 2, 3, 4, 8, 16, 32) * 4:
            costs.record(size, 0, backend.cost(size))
        costs.record_save(backend.save_seconds)
        if source:
            drafter = ModelDrafter(source, costs, rolls_back=backend.max_rollback > 0, always=always)
        drafter = drafter or (LookupDrafter() if speculate else None)
        self.scheduler = Scheduler(backend, PrefixCache(backend, [RamStore(store_bytes)], CHECKPOINTS), costs, drafter)

    def add(self, *jobs):
        for job in jobs:
            sampler = FakeSampler(self.backend, job.id, self.surprise)
            prompt, context = Tokens(list(job.prompts[0].parts)), self.backend.context
            self.scheduler.add(
                [
                    Sequence(
                        job, 0, prompt, sampler, FakeTokenizer(), context, prediction=[], jumps_forward=self.speculate
                    )
                ]
            )
