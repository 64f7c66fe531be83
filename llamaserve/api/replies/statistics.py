"""A reply's logprobs, timings and progress, in the forms that several dialects share."""

from collections.abc import Iterable

from llamaserve.api.encoding import Json
from llamaserve.api.fields.generation import TextBody
from llamaserve.core.events import Finished, TokenLogprob, TokenProgress

_MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[Json]:
    """Returns logprobs in the form that OpenAI's chat, llama.cpp and Ollama share."""
    return [_entry(token) | {"top_logprobs": [_entry(other) for other in token.top]} for token in tokens]


def _entry(token: TokenLogprob) -> Json:
    text = token.piece.decode(errors="replace")
    return {"id": token.id, "token": text, "bytes": list(token.piece), "logprob": max(_MIN_LOGPROB, token.logprob)}


def timings(event: Finished | TokenProgress) -> Json:
    """Returns llama.cpp's `timings`, from which apps show a reply's speed."""
    usage, seconds = event.usage, event.timings
    prefilled = usage.prompt_tokens - usage.cached_tokens
    decoded = max(0, usage.completion_tokens - 1)  # the first token's time is part of the prefill
    return {
        "cache_n": usage.cached_tokens,
        **_phase_fields("prompt", prefilled, prefilled, seconds.prompt_seconds),
        **_phase_fields("predicted", usage.completion_tokens, decoded, seconds.reply_seconds),
        "draft_n": usage.accepted_draft_tokens + usage.rejected_draft_tokens,
        "draft_n_accepted": usage.accepted_draft_tokens,
    }


def _phase_fields(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if timed_tokens else 0.0,
        f"{name}_per_second": timed_tokens / seconds if seconds else 0.0,
    }


class ProgressFields:
    """Makes llama.cpp's `prompt_progress` and `timings`, for a stream that asked for them."""

    def __init__(self, body: TextBody) -> None:
        self._body = body
        self._latest: dict[int, TokenProgress] = {}  # by choice

    def prefill_fields(self, progress: TokenProgress) -> Json:
        """Records the progress, and returns `prompt_progress` if it was asked for and the prefill has advanced."""
        usage, before = progress.usage, self._latest.get(progress.choice)
        self._latest[progress.choice] = progress
        if not self._body.return_progress or (before and before.read == progress.read):
            return {}
        counts = {"total": usage.prompt_tokens, "cache": usage.cached_tokens, "processed": progress.read}
        return {"prompt_progress": counts | {"time_ms": round(1000 * progress.timings.prompt_seconds)}}

    def decode_fields(self, choice: int) -> Json:
        """Returns the `timings` of the choice's latest progress, if they were asked for."""
        is_wanted = self._body.timings_per_token and choice in self._latest
        return {"timings": timings(self._latest[choice])} if is_wanted else {}
