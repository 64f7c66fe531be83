"""`overflow: trim` drops the oldest turns of a conversation until it fits.

It drops them in blocks, so that the following turns are cut at the same place and find their prompt in the cache.
The blocks depend only on how the conversation began, so the same request is always cut alike.
"""

from bisect import bisect_left
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from llamaserve.core import wire
from llamaserve.core.errors import ContextOverflow
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.models.formats import ThreadedFormat

Messages = tuple[Message, ...]

_REPLY_TOKENS = 1024  # left free when nothing limits the reply; chosen by hand
_PICTURE_BYTES = 1024  # text of this size has about as many tokens as a picture


async def trim_request(
    request: ChatRequest, spec: ModelSpec, model: RunningModel, format: ThreadedFormat
) -> ChatRequest:
    """Returns the request without the turns that don't fit, if it or its catalog entry asks for that."""
    should_trim = spec.overflow == "trim" if request.trims is None else request.trims
    if not should_trim:
        return request
    context = model.context
    max_tokens = spec.max_tokens if request.max_tokens is None else request.max_tokens
    reserved = max(1, min(_REPLY_TOKENS if max_tokens is None else max_tokens, context // 4))

    async def fits(messages: Messages) -> bool:
        (prompt,) = (await format.render(replace(request, messages=messages))).prompts
        try:
            return await model.worker.ask(wire.Count(prompt, context)) + reserved <= context
        except ContextOverflow:
            return False

    kept = request.messages if await fits(request.messages) else await trim(request.messages, fits)
    dropped = len(request.messages) - len(kept)
    if not dropped:
        return request
    cause = "The request asks for this." if request.trims else "The catalog asks for this with `overflow: trim`."
    message = (
        f"The oldest messages ({dropped}) were left out, so that the rest and a reply fit the context of {context} "
        f"tokens. {cause}"
    )
    return replace(request, messages=kept, notices=(*request.notices, Notice("history_trimmed", message)))


async def trim(messages: Messages, fits: Callable[[Messages], Awaitable[bool]]) -> Messages:
    """Cuts a conversation that does not fit, at a block's edge if possible. If no cut fits, it takes the last."""
    cuts = _possible_cuts(messages)
    if not cuts:
        return messages

    async def beginning_overflows(cut: int) -> bool:
        return not await fits((*messages[:cut], Message("user", "?")))

    first_fit = await _bisect(cuts, lambda cut: fits(_cut_at(messages, cut)))
    first_overflow = await _bisect(cuts, beginning_overflows)
    offsets = list(accumulate(map(_message_bytes, messages), initial=0))
    total = offsets[-1]
    dropped = [offsets[cut] for cut in cuts]  # the bytes before each cut
    too_little = dropped[first_fit - 1] if first_fit else 0
    block = dropped[max(0, first_overflow - 1)] // 2  # half of what first filled the context
    while block:
        edge = (too_little // block + 1) * block
        index = bisect_left(dropped, edge)
        # Where messages have since become denser, a whole block would drop too much: keep a third of what would fit.
        if index < len(cuts) and 3 * (total - dropped[index]) >= total - dropped[first_fit]:
            return _cut_at(messages, cuts[index])
        block //= 2
    return _cut_at(messages, cuts[first_fit])


async def _bisect(cuts: Sequence[int], holds: Callable[[int], Awaitable[bool]]) -> int:
    """Returns the index of the first cut for which `holds` is true, or else that of the last cut."""
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await holds(cuts[middle]):
            high = middle
        else:
            low = middle + 1
    return low


def _message_bytes(message: Message) -> int:
    """Estimates how much dropping a message frees. System messages are never dropped."""
    if message.role in ("system", "developer"):
        return 0
    texts = message.content, *(call.arguments for call in message.calls)
    return 1 + sum(len(text.encode()) for text in texts) + _PICTURE_BYTES * len(message.pictures)


def _possible_cuts(messages: Sequence[Message]) -> list[int]:
    """Returns where the kept messages may start: at a user's turn, or at an agent's step after the last such turn.

    They never start at a tool's result, so each stays with its call.
    """
    dialogue = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    questions = [index for index in dialogue if messages[index].role == "user"]
    steps = [index for index in dialogue if not questions or index > questions[-1]]
    return [index for index in (*questions, *steps[1:]) if index > dialogue[0]]


def _cut_at(messages: Messages, cut: int) -> Messages:
    """Returns the messages from `cut` on, after the system messages and the last question, which always stay."""
    question = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    return tuple(
        message
        for index, message in enumerate(messages)
        if index >= cut or index == question or message.role in ("system", "developer")
    )
