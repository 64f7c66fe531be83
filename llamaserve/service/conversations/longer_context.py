"""Under `context: auto`, chooses a longer context for a prompt that leaves its reply no room."""

from llamaserve.core import wire
from llamaserve.core.errors import ContextOverflow
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.core.model.plan import padded
from llamaserve.core.pictures import Picture
from llamaserve.registry.pool.pool import Pool
from llamaserve.service.jobs import Prompted

# These count tokens, and were chosen by hand.
_LEAST_REPLY = 1024  # that a reply should have room for, unless it has a lower limit
_SOME_TURNS = 8192


async def longer_context(prompted: Prompted, pool: Pool) -> int | None:
    """Returns the context to load the model with again, or None if it needs no longer one or can't have one."""
    request, rendered, loadable, model, _ = prompted
    spec, context, trained = loadable.spec, model.context, model.info.trained_context
    max_tokens = spec.max_tokens if request.max_tokens is None else request.max_tokens
    reply = _LEAST_REPLY if max_tokens is None else max(1, min(max_tokens, _LEAST_REPLY))
    doubtful = [prompt for prompt in rendered.prompts if not _surely_fits(prompt, context - reply)]
    if spec.context != "auto" or context >= trained or not doubtful:
        return None
    try:
        tokens = max([await model.worker.ask(wire.Count(prompt, trained)) for prompt in doubtful])
    except ContextOverflow:
        return None
    if tokens + reply <= context or tokens >= trained:
        return None
    # A load takes time, so the first choice leaves room for the conversation to go on.
    for wanted in max(2 * context, tokens + _SOME_TURNS), tokens + _SOME_TURNS, tokens + reply, tokens + 1:
        longer = min(padded(wanted), trained)
        if longer > context and await pool.can_have_context(loadable, longer):
            return longer
    return None


def _surely_fits(prompt: Prompt, tokens: int) -> bool:
    """Returns whether the prompt would fit even with a token for each byte, which spares tokenizing it twice."""
    size = 2  # for BOS and EOS
    for part in prompt.parts:
        if isinstance(part, Picture):
            return False
        text = part.text if isinstance(part, Verbatim) else part
        size += len(text.encode(errors="replace")) if isinstance(text, str) else 1
    return size <= tokens
