"""`overflow: trim` drops the oldest turns of a conversation until it fits."""

from collections.abc import Awaitable, Callable, Sequence

from llamaserve.core.requests import Message

Messages = tuple[Message, ...]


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
