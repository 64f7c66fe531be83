"""Tells the model library whether a model fits, and what to draw in the bar for each memory."""

from collections.abc import Iterator
from typing import Literal

from llamaserve.api.encoding import Json
from llamaserve.core.model.plan import Plan
from llamaserve.core.units import format_size
from llamaserve.service.overview import memory_uses

_WITH_CONTEXT = 1.25  # a model's memory over its file's size; a guess


def verdict(level: Literal["good", "tight", "bad"], text: str) -> Json:
    return {"level": level, "text": text}


def fit_by_plan(plan: Plan) -> Json:
    """Says whether and where a downloaded model fits."""
    if plan.paged:
        return verdict("bad", f"Needs {format_size(plan.paged)} more RAM than is free, so it would be very slow")
    place = "in RAM"
    if plan.options.gpu_layers:
        place = "on the GPU" if plan.options.gpu_layers >= plan.layers else "partly on the GPU"
    text = f"Fits {place}, with a context of {plan.options.context:,} tokens"
    return verdict("tight", f"{text}. Memory is short.") if plan.reduced else verdict("good", text)


def fit_by_size(size: int, ram: int, vram: int) -> Json:
    """Guesses from its file's size whether a model will fit, since there is no plan before the download."""
    needed = size * _WITH_CONTEXT
    if needed <= max(ram, vram):
        return verdict("good", f"Should fit {'on the GPU' if needed <= vram else 'in RAM'}")
    free = format_size(ram + vram)
    if size <= ram + vram:
        return verdict("tight", f"May just fit in the {free} of memory that is free")
    return verdict("bad", f"Larger than the {free} of memory that is free")


def memory_bars(plan: Plan, ram: int) -> Iterator[Json]:
    """Yields a bar for each device and one for the RAM, of which the model may use `ram` bytes."""
    for use in memory_uses(plan):
        parts = {"context" if label == "KV" else label: size for label, size in use.parts.items()}
        parts["projector"] = use.projector_bytes
        yield {"name": use.name, "holds": use.holds, "room": ram if use.budget is None else use.budget, "parts": parts}
