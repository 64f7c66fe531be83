"""Prefills the start of a conversation's next prompt while nothing else runs. The front predicts it.

Many templates render a finished reply differently from how it was generated, as by dropping its reasoning, so the
next prompt would have to prefill it again. The slot stays idle throughout, and any request may take it between steps.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from llamaserve.scheduler.backend import Backend, Span
from llamaserve.scheduler.batching import max_step_size
from llamaserve.scheduler.caching.prefix_cache import MIN_WORTH_CACHING, PrefixCache
from llamaserve.scheduler.caching.slots import Slot
from llamaserve.scheduler.step_costs import StepCosts
from llamaserve.scheduler.tokens import MEDIA_ID, Tokens


@dataclass
class NextPrompt:
    job: int  # whose reply it follows
    tokens: Tokens
    keeps_reply: bool  # the client may instead send the reply back as it was generated, so that must stay cached
    has_begun: bool = False


class ReadAhead:
    def __init__(
        self, backend: Backend, cache: PrefixCache, costs: StepCosts, decode: Callable[[list[Span]], float | None]
    ) -> None:
        self._backend, self._cache, self._costs, self._decode = backend, cache, costs, decode
        self.queue: deque[NextPrompt] = deque(maxlen=backend.slots)

    def step(self) -> None:
        """Prefills one chunk of the first prompt in the queue, and drops the prompt once it is done or can't go on."""
        if not self.queue:
            return
        prompt = self.queue[0]
        slot = self._cache.idle_slot_of(prompt.job)
        if slot and not prompt.has_begun:
            prompt.has_begun = self._rewind_if_worthwhile(prompt, slot)
        has_more = slot and prompt.has_begun and self._prefill_chunk(prompt.tokens, slot)
        if not has_more:
            self.queue.popleft()

    def _rewind_if_worthwhile(self, prompt: NextPrompt, slot: Slot) -> bool:
        """Rewinds the slot to where the prompt diverges from it. Returns False if too little would be gained."""
        prompt.tokens.adapters = slot.tokens.adapters
        n_reusable = self._cache.reusable_in_slot(slot, prompt.tokens)
        if media := prompt.tokens.next_media(n_reusable):  # its embeddings are no longer at hand
            prompt.tokens = prompt.tokens.prefix(media.start)
        if len(prompt.tokens) - n_reusable < MIN_WORTH_CACHING:
            return False
        if prompt.keeps_reply:
            # The cache would not restore a copy that adds so little, so the generated reply would be lost.
            is_too_short = len(slot.tokens) - prompt.tokens.common_prefix(slot.tokens) < MIN_WORTH_CACHING
            if is_too_short or not self._cache.save_to_ram_if_it_fits(slot):
                return False
        slot.rewind(n_reusable)
        slot.requested_checkpoints.clear()
        return True

    def _prefill_chunk(self, tokens: Tokens, slot: Slot) -> bool:
        """Runs one short step, and returns whether another should follow. It evicts nothing from a full KV cache."""
        n_past = len(slot.tokens)
        ids = tokens.ids[n_past : n_past + max_step_size(1, self._costs.curve(n_past), self._backend.max_batch)]
        self._backend.use_adapters(tokens.adapters)
        if MEDIA_ID in ids or self._decode([Span(slot.index, tokens.position(n_past), ids, 0)]) is None:
            return False
        slot.extend(ids)
        return len(slot.tokens) < len(tokens)
