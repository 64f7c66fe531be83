"""`overflow: trim` drops the oldest turns of a conversation until it fits."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from llamaserve.core import wire
from llamaserve.core.errors import ContextOverflow
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.registry.pool.pooled_model import RunningModel
from llamaserve.service.formats import ThreadedFormat

Messages = tuple[Message, ...]

_ROOM_TO_REPLY = 1024  # tokens that are left free when nothing limits the reply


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
    """The longest ending that fits, or else the shortest there is. The whole is known not to fit."""
    cuts = _cuts(messages)
    if not cuts:
        return messages
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_from(messages, cuts[middle])):
            high = middle
        else:
            low = middle + 1
    return _from(messages, cuts[low])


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
