"""Builds the overview of a command's MODEL, and prints it as tables with a bar for each memory."""

import shlex
from itertools import accumulate, pairwise

from rich.text import Text

from llamaserve.chat.format import ChatFormat
from llamaserve.cli.options import report_folder_catalog
from llamaserve.cli.terminal import console, print_table, print_warning, progress_bar
from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size
from llamaserve.registry.catalog.source import resolve
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.search import look_up
from llamaserve.service.overview import (
    MemoryUse,
    Overview,
    format_parameter_count,
    format_setting,
    memory_uses,
    settings_in_force,
)
from llamaserve.settings import Settings

_BAR_WIDTH = 48
_MARKS_AND_COLORS = {
    "weights": ("#", "blue"),
    "KV": ("=", "green"),
    "compute": ("+", "yellow"),
    "checkpoints": ("*", "cyan"),
    "drafter": ("~", "magenta"),
    "adapters": ("^", "red"),
    "prompt cache": ("-", "white"),
}


def build_overview(model: str, settings: Settings) -> Overview:
    """Fetches the model if need be, and plans its load for this machine."""
    spec, store = _resolve(model, settings)
    with progress_bar(spec.name) as report:
        files = store.fetch(spec, report)
    return _plan(spec, files, settings, None)


def describe_model(model: str, settings: Settings, vram: int | None, *, needs_files: bool) -> Overview | Preview:
    """Plans the model's load without downloading anything: for this machine, or for a GPU of `vram` bytes.

    A model that is not on disk gets a preview, unless the caller `needs_files`.
    """
    spec, store = _resolve(model, settings)
    missing, pull = store.missing_downloads(spec), f"`llamaserve pull {shlex.quote(model)}`"
    if spec.hf in missing:
        if needs_files:
            raise ModelUnavailable(f"{spec.name} is not downloaded, and its template is in its file. Run {pull} first.")
        found = look_up([spec.hf])[spec.hf]
        if isinstance(found, ModelUnavailable):
            raise ModelUnavailable(f"{spec.name} is not downloaded, and can't be described. {found.message}")
        return Machine.measure(vram).preview(spec, found)
    if missing:
        print_warning(
            f"This leaves out the draft model and the adapters until {pull} has fetched {', '.join(missing)}."
        )
        spec = spec.model_copy(update={"draft": "none", "adapters": ()})
    with progress_bar(spec.name) as report:
        files = store.fetch_local(spec, report)
    return _plan(spec, files, settings, vram)


def _resolve(model: str, settings: Settings) -> tuple[ModelSpec, ModelStore]:
    report_folder_catalog(settings)
    store = ModelStore(settings.cache_dir)
    return resolve(model, settings.catalog, store, settings.overrides), store


def _plan(spec: ModelSpec, files: ModelFiles, settings: Settings, vram: int | None) -> Overview:
    planner = Planner(settings.cache_dir, settings.ram_cache)
    info = planner.describe(files, spec)
    chat_format = ChatFormat(spec, info) if info.kind == "chat" else None
    return Overview(spec, info, planner.plan(spec, files, vram), chat_format)


def print_overview(overview: Overview) -> None:
    info = overview.info
    size = format_parameter_count(info.parameters)
    facts = f"{info.architecture} {info.kind} model, {size} parameters, {info.quantization}"
    console.print(one_line(f"{overview.spec.name}: {facts}, trained on {info.trained_context} tokens"), end="\n\n")
    rows = [[name, format_setting(value), source] for name, value, source in settings_in_force(overview)]
    print_table(["SETTING", "VALUE", "SOURCE"], rows)
    if overview.format:
        console.print()
        print_table(["END MARKER", "SOURCE"], [[marker.text, marker.source] for marker in overview.format.end_markers])
    console.print()
    print_plan(overview.plan)


def print_plan(plan: Plan) -> None:
    for use in memory_uses(plan):
        _print_memory(use)
    for timing in plan.timings:
        console.print(one_line(f"Timed here, {timing}{' (in use)' if timing.name == plan.placement else ''}"))
    projector = plan.projector
    if projector:
        place = f"on {projector.device}" if projector.device else "in RAM"
        line = f"Projector: up to {format_size(projector.bytes)} more {place}, from the first picture on"
        console.print(Text(one_line(line), "bold"))


def _print_memory(use: MemoryUse) -> None:
    """Prints a bar of what the model puts in one memory, with its legend. A device's bar stands for its budget."""
    heading = f"{use.name}: {use.holds}, {format_size(use.footprint.total)}"
    whole = use.footprint.total
    if use.budget is not None:
        heading += f" of the {format_size(use.budget)} that it may use"
        whole = use.budget
    edges = [round(_BAR_WIDTH * size / max(whole, 1)) for size in accumulate(use.parts.values(), initial=0)]
    bar, legend = Text(), Text()
    for (label, size), (start, end) in zip(use.parts.items(), pairwise(edges), strict=True):
        mark, color = _MARKS_AND_COLORS[label]
        bar.append(mark * (end - start), color)
        if size or label in ("weights", "KV", "compute"):
            legend.append(f"  {mark} {label} {format_size(size)}", color)
    console.print(Text(one_line(heading), "bold"))
    console.print(Text.assemble("  [", bar, "." * (_BAR_WIDTH - len(bar)), "]\n", legend))
