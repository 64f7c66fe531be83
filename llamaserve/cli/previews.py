"""Prints what is expected of models that are not on disk: one for `show`, and the picks or matches of `search`."""

import shlex

from rich.text import Text

from llamaserve.cli.overview import print_plan
from llamaserve.cli.terminal import console, print_note, print_table, print_warning
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.search import Match, SearchResult
from llamaserve.service.overview import format_parameter_count
from llamaserve.service.previews import caveats, expected_fit, place_of, rounded_speed


def print_preview(preview: Preview) -> None:
    spec, model, plan = preview.spec, preview.model, preview.plan
    kind = preview.kind
    facts = f"{model.shape.architecture} {kind} model", f"{format_parameter_count(model.parameters)} parameters"
    trained = f"trained on {model.shape.context_length} tokens"
    lines = [
        f"{spec.name}: {', '.join(filter(None, (*facts, model.quant, trained)))}",
        spec.description,
        f"Not downloaded: {format_size(preview.download_bytes)} from {model.hf}",
        *caveats(preview),
    ]
    for line in filter(None, lines):
        console.print(one_line(line))
    console.print(f"\nEstimate: {one_line(expected_fit(preview).text)}")
    if preview.speed:
        console.print(f"Estimate: {'writes' if kind == 'chat' else 'reads'} about {_speed(preview)} tokens a second")
    if plan:
        console.print()
        print_plan(plan)
    for notice in (*spec.lint_warnings, *(plan.notices if plan else ())):
        print_warning(notice.message)
    print_note(f"After {_pull_command(preview)}, this shows the exact plan and every setting.")


def print_search(result: SearchResult, machine: Machine, pulled: list[str]) -> None:
    """Prints the matches or the picks. `pulled` has the repos that are on disk."""
    if result.problem:
        outcome = "Some repos are missing below." if result.matches else "These are our picks instead."
        print_warning(f"{result.problem} {outcome}")
    if not (result.matches or result.picks):
        print_note(f"No GGUF repo on the Hub matches {result.words!r}. Try fewer words, or none for our picks.")
        return
    for match in result.matches:
        _print_match(match, match.preview.model.hf in pulled)
    if result.picks:
        _print_picks(result.picks, pulled)
    if result.has_more:
        print_note("These are the most downloaded of the matches. Add a word to find others.")
    memories = [f"{format_size(device.free)} on {device.name}" for device in machine.devices]
    free = " and ".join([*memories, f"{format_size(machine.ram)} of RAM"])
    print_note(f"Context, fit and speed are estimates, for {free} free. To try one: llamaserve chat MODEL")


def _print_match(match: Match, is_on_disk: bool) -> None:
    """Prints a repo in lines of its own, since its name would not leave room for a table."""
    preview = match.preview
    size = "on disk" if is_on_disk else f"{format_size(preview.download_bytes)} to download"
    facts = size, _size_and_kind(preview), "sees pictures" if preview.model.projector else ""
    fit = expected_fit(preview).text
    if preview.speed:
        fit = f"{fit.removesuffix('.')}; about {_speed(preview)} tokens/s (estimate)"
    console.print(Text(one_line(preview.spec.name), "bold"))
    for line in (f"{', '.join(filter(None, facts))}, {match.downloads:,} downloads a month", fit, *caveats(preview)):
        console.print(f"  {one_line(line)}")


def _print_picks(picks: dict[str, Preview], pulled: list[str]) -> None:
    rows = []
    for purpose, preview in picks.items():
        plan = preview.plan
        size = "on disk" if preview.model.hf in pulled else format_size(preview.download_bytes)
        fit = place_of(plan) if plan and not plan.paged else expected_fit(preview).brief
        rows.append(
            [purpose, preview.spec.name, size, str(plan.options.context) if plan else "-", fit, _speed(preview)]
        )
    print_table(["FOR", "MODEL", "DOWNLOAD", "CONTEXT", "FITS", "EST. TOKENS/S"], rows, whole="MODEL")
    console.print()
    for name, description in {each.spec.name: each.spec.description for each in picks.values()}.items():
        console.print(one_line(f"{name}: {description}"))


def _size_and_kind(preview: Preview) -> str:
    """Returns a text such as "8.0B chat model"."""
    return f"{format_parameter_count(preview.model.parameters)} {preview.kind} model"


def _speed(preview: Preview) -> str:
    speed = rounded_speed(preview)
    return f"{speed:g}" if speed else "-"


def _pull_command(preview: Preview) -> str:
    return f"`llamaserve pull {shlex.quote(preview.spec.name)}`"
