from llamaserve.api.encoding import Json
from llamaserve.core.events import Finished


def timings(finished: Finished) -> Json:
    """llama.cpp's `timings`, from which apps show a reply's speed."""
    usage = finished.usage
    return {
        "cache_n": usage.cached_tokens,
        **_phase("prompt", usage.prompt_tokens - usage.cached_tokens, finished.timings.prompt_seconds),
        **_phase("predicted", usage.completion_tokens, finished.timings.reply_seconds),
        "draft_n": usage.accepted_draft_tokens + usage.rejected_draft_tokens,
        "draft_n_accepted": usage.accepted_draft_tokens,
    }


def _phase(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
