"""Keeps the reasoning that led to a tool call, for a client that asked not to get it and so can't send it back.

A thinking model is trained to see its reasoning until the user speaks again. Without it, the model loses its plan, and
the next prompt differs from what is cached. It is kept in memory only, under the id of the reply's first call.
"""

from dataclasses import replace

from cachetools import TTLCache

from llamaserve.core.requests import ChatRequest, Message

# These were chosen by hand.
_MOST_CHARACTERS = 2**24
_ENTRY_CHARACTERS = 256  # about the bytes that an entry takes beside its text
_SECONDS = 86_400


class OmittedReasoning:
    def __init__(self) -> None:
        self._by_call: TTLCache[str, str] = TTLCache(_MOST_CHARACTERS, _SECONDS, getsizeof=_size)

    def keep(self, call_id: str, reasoning: str) -> None:
        if reasoning and _size(reasoning) <= _MOST_CHARACTERS:
            self._by_call[call_id] = reasoning

    def restore(self, request: ChatRequest) -> ChatRequest:
        """Returns the request with the kept reasoning in each message that has its call and no reasoning."""

        def restored(message: Message) -> Message:
            kept = next(filter(None, (self._by_call.get(call.id) for call in message.calls)), None)
            return replace(message, reasoning=kept) if kept and not message.reasoning.strip() else message

        return replace(request, messages=tuple(map(restored, request.messages))) if self._by_call else request


def _size(reasoning: str) -> int:
    return _ENTRY_CHARACTERS + len(reasoning)
