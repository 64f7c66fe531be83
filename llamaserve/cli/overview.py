"""Builds the overview of a command's MODEL, and prints it as tables with a bar for each memory."""

from dataclasses import astuple
from itertools import accumulate, pairwise

from rich.text import Text

from llamaserve.chat.format import ChatFormat
from llamaserve.cli.options import report_folder_catalog
from llamaserve.cli.terminal import console, print_table, progress_bar
from llamaserve.core.model.plan import Footprint, Plan
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size
from llamaserve.registry.catalog.source import resolve
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.service.overview import Overview, format_setting, settings_in_force
from llamaserve.settings import Settings

_BAR_WIDTH = 48
_PARTS = (
    ("weights", "#", "blue"),
    ("KV", "=", "green"),
    ("compute", "+", "yellow"),
    ("checkpoints", "*", "cyan"),
    ("drafter", "~", "magenta"),
    ("adapters", "^", "red"),
    ("prompt cache", "-", "white"),
)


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
    size = f"{info.parameters / 1e9:.1f}B" if info.parameters >= 1e9 else f"{info.parameters / 1e6:.3g}M"
    facts = f"{info.architecture} {info.kind} model, {size} parameters, {info.quantization}"
    console.print(one_line(f"{overview.spec.name}: {facts}, trained on {info.trained_context} tokens"), end="\n\n")
    rows = [[name, format_setting(value), source] for name, value, source in settings_in_force(overview)]
    print_table(["SETTING", "VALUE", "SOURCE"], rows)
    if overview.format:
        console.print()
        print_table(["END MARKER", "SOURCE"], [[marker.text, marker.source] for marker in overview.format.end_markers])
    console.print()
    _print_plan(overview.plan)


def _print_plan(plan: Plan) -> None:
    options = plan.options
    for (name, budget), layers in zip(plan.budgets.items(), options.split, strict=True):
        footprint = plan.devices.get(name, Footprint())
        use = f"{format_size(footprint.total)} of the {format_size(budget)} that it may use"
        _print_memory(f"{name}: {layers} of {plan.layers} layers, {use}", footprint, budget)
    experts = f" and the experts of {options.cpu_experts}" if options.cpu_experts else ""
    layers_left = plan.layers - options.gpu_layers
    heading = f"RAM: {layers_left} of {plan.layers} layers{experts}, {format_size(plan.host_bytes)}"
    _print_memory(heading, plan.host, plan.host_bytes)
    if projector := plan.projector:
        place = f"on {projector.device}" if projector.device else "in RAM"
        line = f"Projector: up to {format_size(projector.bytes)} more {place}, from the first picture on"
        console.print(Text(one_line(line), "bold"))


def _print_memory(heading: str, footprint: Footprint, whole: int) -> None:
    """Prints a bar that stands for `whole` bytes and shows the footprint's parts, with its legend."""
    sizes = astuple(footprint)
    edges = [round(_BAR_WIDTH * size / max(whole, 1)) for size in accumulate(sizes, initial=0)]
    bar, legend = Text(), Text()
    for (label, mark, color), size, (start, end) in zip(_PARTS, sizes, pairwise(edges), strict=True):
        bar.append(mark * (end - start), color)
        if size or label in ("weights", "KV", "compute"):
            legend.append(f"  {mark} {label} {format_size(size)}", color)
    console.print(Text(one_line(heading), "bold"))
    console.print(Text.assemble("  [", bar, "." * (_BAR_WIDTH - len(bar)), "]\n", legend))
