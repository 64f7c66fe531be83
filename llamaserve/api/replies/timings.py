from llamaserve.api.encoding import Json
from llamaserve.api.fields.generation import TextBody
from llamaserve.core.events import Finished, TokenProgress


def timings(event: Finished | TokenProgress) -> Json:
    """llama.cpp's `timings`, from which apps show a reply's speed."""
    usage, seconds = event.usage, event.timings
    read, written = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        **_phase("prompt", read, read, seconds.prompt_seconds),
        **_phase("predicted", written, max(0, written - 1), seconds.reply_seconds),  # the first came with the prompt
        "draft_n": usage.accepted_draft_tokens + usage.rejected_draft_tokens,
        "draft_n_accepted": usage.accepted_draft_tokens,
    }


def _phase(name: str, tokens: int, timed: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed if timed else 0.0,
        f"{name}_per_second": timed / seconds if seconds else 0.0,
    }


class ProgressFields:
    """llama.cpp's `prompt_progress` and `timings`, for a stream that asked for them."""

    def __init__(self, body: TextBody) -> None:
        self._body = body
        self._latest: dict[int, TokenProgress] = {}  # by choice

    def of_prompt(self, progress: TokenProgress) -> Json:
        """Takes every `TokenProgress`. Gives nothing once the whole prompt has been reported."""
        usage, before = progress.usage, self._latest.get(progress.choice)
        self._latest[progress.choice] = progress
        if not self._body.return_progress or (before and before.read == progress.read):
            return {}
        counts = {"total": usage.prompt_tokens, "cache": usage.cached_tokens, "processed": progress.read}
        return {"prompt_progress": counts | {"time_ms": round(1000 * progress.timings.prompt_seconds)}}

    def of_text(self, choice: int) -> Json:
        is_wanted = self._body.timings_per_token and choice in self._latest
        return {"timings": timings(self._latest[choice])} if is_wanted else {}
