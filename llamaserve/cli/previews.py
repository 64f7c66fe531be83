"""Prints what is expected of models that are not on disk: one for `show`, and a table of them for `search`."""

import shlex

from llamaserve.cli.overview import print_plan
from llamaserve.cli.terminal import console, print_note, print_table, print_warning
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.search import SearchResult
from llamaserve.service.overview import format_parameter_count
from llamaserve.service.previews import caveats, expected_fit, place_of, rounded_speed

_HEADINGS = ["DOWNLOAD", "CONTEXT", "FITS", "EST. TOKENS/S"]


def print_preview(preview: Preview) -> None:
    spec, model, plan = preview.spec, preview.model, preview.plan
    kind = plan.options.kind if plan else model.shape.kind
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

    def figures(preview: Preview) -> list[str]:
        plan = preview.plan
        download = "on disk" if preview.model.hf in pulled else format_size(preview.download_bytes)
        fit = place_of(plan) if plan and not plan.paged else expected_fit(preview).brief
        return [download, str(plan.options.context) if plan else "-", fit, _speed(preview)]

    if result.problem:
        outcome = "Some repos are missing below." if result.matches else "These are our picks instead."
        print_warning(f"{result.problem} {outcome}")
    if result.matches:
        shown = [match.preview for match in result.matches]
        print_table(["MODEL", *_HEADINGS], [[_name(each), *figures(each)] for each in shown], whole="MODEL")
    elif result.picks:
        shown = list(result.picks.values())
        rows = [[purpose, _name(each), *figures(each)] for purpose, each in result.picks.items()]
        print_table(["FOR", "MODEL", *_HEADINGS], rows, whole="MODEL")
        console.print()
        for name, description in {each.spec.name: each.spec.description for each in shown}.items():
            console.print(one_line(f"{name}: {description}"))
    else:
        print_note(f"No GGUF repo on the Hub matches {result.words!r}. Try fewer words, or none for our picks.")
        return
    for preview in shown:
        if preview.model.gate:
            print_note(f"{preview.model.gate} Until then, its figures are those of a typical model of its size.")
    if result.has_more:
        print_note("These are the most downloaded of the matches. Add a word to find others.")
    memories = [f"{format_size(device.free)} on {device.name}" for device in machine.devices]
    free = " and ".join([*memories, f"{format_size(machine.ram)} of RAM"])
    print_note(f"Context, fit and speed are estimates, for {free} free. To try one: llamaserve chat MODEL")


def _name(preview: Preview) -> str:
    return f"{preview.spec.name} (gated)" if preview.model.gate else preview.spec.name


def _speed(preview: Preview) -> str:
    speed = rounded_speed(preview)
    return f"{speed:g}" if speed else "-"


def _pull_command(preview: Preview) -> str:
    return f"`llamaserve pull {shlex.quote(preview.spec.name)}`"
