"""A memory plan as the model library shows it: whether the model fits, and the parts of a bar for each memory."""

from collections.abc import Iterator
from typing import Literal

from llamaserve.api.encoding import Json
from llamaserve.core.model.plan import Footprint, Plan
from llamaserve.core.units import format_size

_WITH_CONTEXT = 1.25


def verdict(level: Literal["good", "tight", "bad"], text: str) -> Json:
    return {"level": level, "text": text}


def fit_of(plan: Plan) -> Json:
    if plan.paged:
        return verdict("bad", f"Needs {format_size(plan.paged)} more RAM than is free, so it would be very slow")
    on_gpu = plan.options.gpu_layers
    place = "in RAM" if not on_gpu else "on the GPU" if on_gpu >= plan.layers else "partly on the GPU"
    text = f"Fits {place}, with a context of {plan.options.context:,} tokens"
    return verdict("tight", f"{text}. Memory is short.") if plan.reduced else verdict("good", text)


def fit_by_size(size: int, ram: int, vram: int) -> Json:
    """Before the download there is no plan, so the context's share is a guess."""
    needed = size * _WITH_CONTEXT
    if needed <= max(ram, vram):
        return verdict("good", f"Should fit {'on the GPU' if needed <= vram else 'in RAM'}")
    room = format_size(ram + vram)
    if size <= ram + vram:
        return verdict("tight", f"May just fit in the {room} of memory that is free")
    return verdict("bad", f"Larger than the {room} of memory that is free")


def memories_of(plan: Plan, ram: int) -> Iterator[Json]:
    """`ram` is how much of it the model may use."""
    options = plan.options
    for (name, budget), layers in zip(plan.budgets.items(), options.split, strict=True):
        parts = _parts(plan, plan.devices.get(name, Footprint()), name)
        yield {"name": name, "holds": f"{layers} of {plan.layers} layers", "room": budget, "parts": parts}
    experts = f" and the experts of {options.cpu_experts}" if options.cpu_experts else ""
    holds = f"{plan.layers - options.gpu_layers} of {plan.layers} layers{experts}"
    yield {"name": "RAM", "holds": holds, "room": ram, "parts": _parts(plan, plan.host, None)}


def _parts(plan: Plan, footprint: Footprint, device: str | None) -> dict[str, int]:
    return {
        "weights": footprint.weights,
        "context": footprint.kv,
        "compute": footprint.compute,
        "checkpoints": footprint.checkpoints,
        "drafter": footprint.draft,
        "adapters": footprint.adapters,
        "prompt cache": footprint.prompt_cache,
        "projector": plan.projector.bytes if plan.projector and plan.projector.device == device else 0,
    }
