"""Words a plan's fit and a preview, the same for the terminal and for the chat page."""

from typing import Any, Literal, NamedTuple

from llamaserve.core.model.plan import Plan
from llamaserve.core.units import format_size
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.search import SearchResult


class Fit(NamedTuple):
    level: Literal["good", "tight", "bad"]
    brief: str  # answers "does it fit?" in a table
    text: str


def fit_of(plan: Plan) -> Fit:
    """Says whether and where a plan fits."""
    if plan.paged:
        text = f"Needs {format_size(plan.paged)} more RAM than is free, so it would be very slow"
        return Fit("bad", "no, runs slowly", text)
    text = f"Fits {place_of(plan)}, with a context of {plan.options.context:,} tokens"
    return Fit("tight", "yes, reduced", f"{text}. Memory is short.") if plan.reduced else Fit("good", "yes", text)


def expected_fit(preview: Preview) -> Fit:
    if not preview.plan:
        return Fit("bad", "no", preview.problem)
    fit = fit_of(preview.plan)
    return fit._replace(text=fit.text.replace("Fits", "Should fit", 1))


def place_of(plan: Plan) -> str:
    if not plan.options.gpu_layers:
        return "in RAM"
    return "on the GPU" if plan.is_wholly_offloaded else "partly on the GPU"


def rounded_speed(preview: Preview) -> float | None:
    """Returns the tokens a second to two digits, since more would claim too much."""
    return float(f"{preview.speed:.2g}") if preview.speed else None


def caveats(preview: Preview) -> list[str]:
    """Returns what the user must know beside the figures."""
    model, notes = preview.model, []
    if model.gate:
        notes.append(model.gate)
    if model.is_rough:
        notes.append(
            "Its metadata can't be read, so its context, fit and speed are those of a typical model of its size."
        )
    if model.safetensors:
        notes.append(
            f"It is converted once, which takes {format_size(model.weights + model.projector)} more of the disk."
        )
    return notes


def as_data(preview: Preview) -> dict[str, Any]:
    """Returns the preview as `show --json` and `search --json` print it."""
    model, plan, fit = preview.model, preview.plan, expected_fit(preview)
    return {
        "name": preview.spec.name,
        "hf": model.hf,
        "description": preview.spec.description,
        "kind": preview.kind,
        "parameters": model.parameters,
        "quant": model.quant,
        "sees_pictures": bool(model.projector) and preview.spec.projector == "auto",
        "gated": bool(model.gate),
        "download_bytes": preview.download_bytes,
        "trained_context": model.shape.context_length,
        "estimate": {
            "fit": {"level": fit.level, "text": fit.text},
            "context": plan.options.context if plan else None,
            "tokens_per_second": rounded_speed(preview),
            "device_bytes": plan.device_bytes if plan else None,
            "host_bytes": plan.host_bytes if plan else None,
        },
        "notes": caveats(preview),
    }


def search_as_data(result: SearchResult, machine: Machine, pulled: list[str]) -> dict[str, Any]:
    """Returns the result as `search --json` prints it. `pulled` has the repos that are on disk."""

    def with_state(preview: Preview) -> dict[str, Any]:
        return as_data(preview) | {"downloaded": preview.model.hf in pulled}

    return {
        "words": result.words,
        "machine": {
            "ram_bytes": machine.ram,
            "devices": [{"name": each.name, "free_bytes": each.free} for each in machine.devices],
        },
        "picks": [{"purpose": purpose} | with_state(preview) for purpose, preview in result.picks.items()],
        "matches": [with_state(match.preview) | {"downloads": match.downloads} for match in result.matches],
        "has_more": result.has_more,
        "problem": result.problem,
    }
