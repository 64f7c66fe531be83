from llamaserve.api.encoding import Json
from llamaserve.core.events import Finished


def timings(finished: Finished) -> Json:
    """llama.cpp's `timings`, from which apps show a reply's speed."""
    usage, seconds = finished.usage, finished.timings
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
