"""While nothing runs, brings a conversation's slot to where its next prompt will begin.

Many templates write a finished reply differently from how it was generated, as by dropping its reasoning, so the
next prompt would read it again. The slot stays idle throughout, and any request may take it between two steps.
"""

from collections import deque
from dataclasses import dataclass

from llamaserve.scheduler.backend import Backend, Span
from llamaserve.scheduler.batching import chunk_size
from llamaserve.scheduler.caching.prefix_cache import WORTH_KEEPING, PrefixCache
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens


@dataclass
class NextPrompt:
    job: int  # whose reply it follows
    tokens: Tokens
    keeps_reply: bool  # the client may instead send the reply back as it was generated
    has_begun: bool = False


class ReadAhead:
    def __init__(self, backend: Backend, cache: PrefixCache, costs: StepCosts) -> None:
        self._backend, self._cache, self._costs = backend, cache, costs
        self.waiting: deque[NextPrompt] = deque(maxlen=backend.slots)

    def step(self) -> None:
        wanted = self.waiting[0]
        slot = self._cache.slot_of(wanted.job)
        if not (slot and (wanted.has_begun or self._begin(wanted, slot)) and self._read(wanted.tokens, slot)):
            self.waiting.popleft()

    def _begin(self, wanted: NextPrompt, slot: Slot) -> bool:
        wanted.tokens.adapters = slot.tokens.adapters
        reach = self._cache.reach(slot, wanted.tokens)
        if media := wanted.tokens.next_media(reach):  # its rows are no longer at hand
            wanted.tokens = wanted.tokens.prefix(media.start)
        if len(wanted.tokens) - reach < WORTH_KEEPING:
            return False
        # The cache comes back to a copy only for a gain that is worth restoring it.
        is_lost = len(slot.tokens) - wanted.tokens.common_prefix(slot.tokens) < WORTH_KEEPING
        if wanted.keeps_reply and (is_lost or not self._cache.keep_if_there_is_room(slot)):
            return False
        slot.rewind(reach)
        slot.wanted_checkpoints.clear()
        wanted.has_begun = True
        return True

    def _read(self, tokens: Tokens, slot: Slot) -> bool:
        """One short step. It evicts nothing, so a full pool ends the reading."""
        depth, room = len(slot.tokens), self._backend.max_batch
        ids = tokens.ids[depth : depth + min(room, 1 + chunk_size(1, self._costs.curve(depth), room))]
        self._backend.use_adapters(tokens.adapters)
        if MEDIA_ID in ids or self._backend.decode([Span(slot.index, tokens.position(depth), ids, 0)]) is None:
            return False
        slot.extend(ids)
        return len(slot.tokens) < len(tokens)
