"""`doctor`: names what is wrong, with the fix."""

import logging
from itertools import chain
from typing import TYPE_CHECKING

import typer
from rich.text import Text

from llamaserve.cli.options import CatalogOption, OptionalModelArgument, settings_from
from llamaserve.cli.terminal import console
from llamaserve.core.text import one_line, printable

if TYPE_CHECKING:
    from llamaserve.cli.checks.finding import Finding

_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}


def doctor(model: OptionalModelArgument = None, catalog: CatalogOption = None) -> None:
    """Check the engine and the devices. With a model, run it and name what is wrong, with the fix."""
    from llamaserve.cli.checks.machine import check_machine
    from llamaserve.cli.checks.model import check_model

    logging.getLogger("llamaserve").addHandler(logging.NullHandler())  # the findings say it all
    settings = settings_from(catalog=catalog)
    seen: set[Finding] = set()
    for finding in chain(check_machine(), check_model(model, settings) if model else ()):
        if finding not in seen:
            seen.add(finding)
            _print(finding)
    if faults := sum(finding.level == "fault" for finding in seen):
        console.print(f"\nFound {faults} {'fault' if faults == 1 else 'faults'}.")
        raise typer.Exit(1)
    console.print("\nFound nothing wrong.")


def _print(finding: "Finding") -> None:
    level = (finding.level.ljust(7), _STYLES[finding.level])
    console.print(Text.assemble(level, (f"{finding.topic}: ", "bold"), printable(finding.message)))
    if finding.lines:
        console.print("       In the model's catalog entry, write:")
    for line in finding.lines:
        console.print(f"           {one_line(line)}")
