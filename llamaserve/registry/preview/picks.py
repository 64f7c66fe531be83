"""Chooses for a machine: among the shipped models for each purpose, and among the quants of a repo. Pure functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from llamaserve.registry.downloads.quants import bits_of
from llamaserve.registry.preview.previewer import Preview

# All of these were chosen by hand. Speeds are in tokens a second.
_READING_SPEED = 5  # about as fast as people read
_BRISK_SPEED = 30
_MOST_BITS = 8  # more are not worth their size


@dataclass(frozen=True)
class Purpose:
    candidates: Mapping[str, float]  # shipped models, best first, each with the least speed at which it is worth it
    least_context: int = 0


PURPOSES = {
    "chat": Purpose(
        {"gpt-oss-20b": _BRISK_SPEED, "qwen3.5-4b": _READING_SPEED, "llama-3.2-1b": _READING_SPEED, "smollm2-360m": 0},
        least_context=8192,
    ),
    # A coding agent's instructions alone take many thousands of tokens.
    "coding": Purpose(dict.fromkeys(("qwen3-coder-30b", "gpt-oss-20b", "qwen3.5-4b"), _READING_SPEED), 16384),
    "pictures": Purpose({"qwen3.5-4b": _READING_SPEED, "gemma-4-e2b": _READING_SPEED, "smolvlm-256m": 0}, 4096),
    "search": Purpose({"qwen3-embedding-0.6b": 250, "all-minilm": 0}),
}


def pick(purpose: Purpose, previews: Mapping[str, Preview]) -> Preview:
    """Returns the first candidate that is fast enough and has the context. Without one, it is the last and smallest."""
    for name, least_speed in purpose.candidates.items():
        preview = previews[name]
        has_context = preview.plan and preview.plan.options.context >= purpose.least_context
        if has_context and preview.speed and preview.speed >= least_speed:
            break
    return preview


def best_quant(previews: Sequence[Preview]) -> Preview:
    """Returns the quant to download, given the previews of all, with the usual one first.

    A larger one is taken if it stays brisk and gives up nothing that the usual one has. A smaller one is taken only if
    the usual one does not fit: the largest that does, or else the smallest of all.
    """
    usual = previews[0]
    if not usual.speed:
        smaller = [each for each in previews if each.download_bytes <= usual.download_bytes]
        return _largest(each for each in smaller if each.speed) or min(smaller, key=lambda each: each.download_bytes)
    worthy = (each for each in previews if bits_of(each.model.quant) <= _MOST_BITS and _is_as_good(each, usual))
    return _largest(each for each in worthy if each.download_bytes > usual.download_bytes) or usual


def _is_as_good(preview: Preview, usual: Preview) -> bool:
    if not (preview.plan and usual.plan and preview.speed and preview.speed >= _BRISK_SPEED):
        return False
    ours, theirs = preview.plan.options, usual.plan.options
    same_places = (ours.gpu_layers, ours.cpu_experts) == (theirs.gpu_layers, theirs.cpu_experts)
    return same_places and (ours.context, ours.kv_cache) == (theirs.context, theirs.kv_cache)


def _largest(previews: Iterable[Preview]) -> Preview | None:
    return max(previews, key=lambda each: each.download_bytes, default=None)
