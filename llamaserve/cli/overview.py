"""Builds the overview of a command's MODEL, and prints it as tables with a bar for each memory."""

from itertools import accumulate, pairwise

from rich.text import Text

from llamaserve.chat.format import ChatFormat
from llamaserve.cli.options import report_folder_catalog
from llamaserve.cli.terminal import console, print_table, progress_bar
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size
from llamaserve.registry.catalog.source import resolve
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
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


def build_overview(model: str, settings: Settings, vram: int | None = None) -> Overview:
    """Fetches the model if need be, and plans its load: for this machine, or for a GPU of `vram` bytes."""
    report_folder_catalog(settings)
    store, planner = ModelStore(settings.cache_dir), Planner(settings.cache_dir, settings.ram_cache)
    spec = resolve(model, settings.catalog, store, settings.overrides)
    with progress_bar(spec.name) as report:
        files = store.fetch(spec, report)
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
    for use in memory_uses(overview.plan):
        _print_memory(use)
    projector = overview.plan.projector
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
