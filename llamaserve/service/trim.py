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

_ROOM_TO_REPLY = 1024  # tokens that are left free when nothing limits the reply
_PICTURE_BYTES = 1024  # about as many tokens


def is_to_be_trimmed(request: ChatRequest, spec: ModelSpec) -> bool:
    return spec.overflow == "trim" if request.trims is None else request.trims


async def trimmed(request: ChatRequest, spec: ModelSpec, model: RunningModel, format: ThreadedFormat) -> ChatRequest:
    context, limit = model.context, spec.max_tokens if request.max_tokens is None else request.max_tokens
    room = max(1, min(_ROOM_TO_REPLY if limit is None else limit, context // 4))

    async def fits(messages: Messages) -> bool:
        (prompt,) = (await format.render(replace(request, messages=messages))).prompts
        try:
            return await model.worker.ask(wire.Count(prompt, context)) + room <= context
        except ContextOverflow:
            return False

    kept = request.messages if await fits(request.messages) else await trim(request.messages, fits)
    if not (dropped := len(request.messages) - len(kept)):
        return request
    message = (
        f"The oldest messages ({dropped}) were left out, so that the rest and a reply fit the context of {context} "
        "tokens. "
    ) + ("The request asks for this." if request.trims else "The catalog asks for this with `overflow: trim`.")
    return replace(request, messages=kept, notices=(*request.notices, Notice("history_trimmed", message)))


async def trim(messages: Messages, fits: Callable[[Messages], Awaitable[bool]]) -> Messages:
    """An ending that fits and starts at a block, or else the shortest there is. The whole is known not to fit."""
    if not (cuts := _cuts(messages)):
        return messages

    async def overflows(cut: int) -> bool:
        return not await fits((*messages[:cut], Message("user", "?")))

    least = await _first(cuts, lambda cut: fits(_from(messages, cut)))
    filled = await _first(cuts, overflows)
    offsets = list(accumulate((_size(each) for each in messages), initial=0))
    block = offsets[cuts[max(0, filled - 1)]] // 2  # half of what first filled the context
    ends = [offsets[cut] for cut in cuts]
    while block:
        edge = -(-(ends[least - 1] + 1 if least else 1) // block) * block
        first = bisect_left(ends, edge)
        # Where messages have since become denser, a whole block would drop too much.
        if first < len(cuts) and 3 * (offsets[-1] - ends[first]) >= offsets[-1] - ends[least]:
            return _from(messages, cuts[first])
        block //= 2
    return _from(messages, cuts[least])


async def _first(cuts: Sequence[int], holds: Callable[[int], Awaitable[bool]]) -> int:
    """The index of the first cut for which it holds, or else of the last."""
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await holds(cuts[middle]):
            high = middle
        else:
            low = middle + 1
    return low


def _size(message: Message) -> int:
    if message.role in ("system", "developer"):
        return 0
    texts = message.content, *(call.arguments for call in message.calls)
    return 1 + sum(len(text.encode()) for text in texts) + _PICTURE_BYTES * len(message.pictures)


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Where an ending may start: at a user's turn, or at one of the steps that an agent took after the last.

    It never starts at a tool's result, so each stays with its call.
    """
    dialogue = [index for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    questions = [index for index in dialogue if messages[index].role == "user"]
    steps = [index for index in dialogue if not questions or index > questions[-1]]
    return [index for index in (*questions, *steps[1:]) if index > dialogue[0]]


def _from(messages: Messages, cut: int) -> Messages:
    """What follows the cut, after the instructions and the last question, which always stay."""
    question = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    return tuple(
        message
        for index, message in enumerate(messages)
        if index >= cut or index == question or message.role in ("system", "developer")
    )
