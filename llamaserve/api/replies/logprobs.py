from collections.abc import Iterable

from llamaserve.api.encoding import Json
from llamaserve.core.events import Logprobs, TokenLogprob

_MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class PendingLogprobs:
    """Holds logprobs until their text comes, since a stream's clients want the two in one chunk."""

    def __init__(self) -> None:
        self._tokens: dict[int, list[TokenLogprob]] = {}

    def hold(self, event: Logprobs) -> None:
        self._tokens.setdefault(event.choice, []).extend(event.tokens)

    def take(self, choice: int) -> list[TokenLogprob] | None:
        return self._tokens.pop(choice, None)


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """Returns logprobs in the form that OpenAI's chat, llama.cpp and Ollama share."""
    return [_entry(token) | {"top_logprobs": [_entry(other) for other in token.top]} for token in tokens]


def _entry(token: TokenLogprob) -> Json:
    text = token.piece.decode(errors="replace")
    return {"id": token.id, "token": text, "bytes": list(token.piece), "logprob": max(_MIN_LOGPROB, token.logprob)}
