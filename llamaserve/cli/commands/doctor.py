"""`doctor`: names what is wrong, with the fix."""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import typer
from rich.text import Text

from llamaserve.cli.checks import Finding
from llamaserve.cli.options import CatalogOption, OptionalModelArgument, settings_from
from llamaserve.cli.terminal import console
from llamaserve.core.text import one_line, printable

if TYPE_CHECKING:
    from llamaserve.settings import Settings

_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}


def doctor(model: OptionalModelArgument = None, catalog: CatalogOption = None) -> None:
    """Check the engine and the devices, and run a model: yours, or a tiny one. Names what is wrong, with the fix."""
    logging.getLogger("llamaserve").addHandler(logging.NullHandler())  # the findings say it all
    seen: set[Finding] = set()
    for finding in _run_checks(model, settings_from(catalog=catalog)):
        if finding not in seen:
            seen.add(finding)
            _print_finding(finding)
    faults = [finding.level for finding in seen].count("fault")
    if faults:
        console.print(f"\nFound {faults} {'fault' if faults == 1 else 'faults'}.")
        raise typer.Exit(1)
    console.print("\nFound nothing wrong.")


def _run_checks(model: str | None, settings: "Settings") -> Iterator[Finding]:
    from llamaserve.cli.checks.installation import check_catalog, check_machine, check_worker
    from llamaserve.cli.checks.model import check_model

    for finding in check_machine():
        yield finding
        if (finding.level, finding.topic) == ("fault", "engine"):
            return  # every other check would only say it again
    yield from check_catalog(settings)
    yield from check_model(model, settings) if model else check_worker(settings)


def _print_finding(finding: Finding) -> None:
    level = (finding.level.ljust(7), _STYLES[finding.level])
    console.print(Text.assemble(level, (f"{finding.topic}: ", "bold"), printable(finding.message)))
    if finding.lines:
        console.print("       In the model's catalog entry, write:")
    for line in finding.lines:
        console.print(f"           {one_line(line)}")
