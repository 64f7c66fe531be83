"""What commands print. Results go to standard output; progress, warnings and errors to standard error."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from llamaserve.core.text import one_line, printable

# Markup and emoji codes are off, since names and messages come from files and models. Style with rich.text.Text.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
error_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
_NARROWEST = 7  # a column of a table, with the space before it


def set_up_streams() -> None:
    """Makes pipes and files UTF-8 with unchanged line ends. The system's own encoding may not hold a model's text."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", newline="")
            stream.reconfigure(errors="backslashreplace")


def print_model_text(text: str) -> None:
    """Prints a part of a reply: exactly to a pipe or a file, and with control codes escaped on a terminal."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_line(message: str) -> None:
    """Prints a result on standard output, with control codes escaped."""
    console.print(printable(message))


def print_error(message: str) -> None:
    error_console.print(Text.assemble(("error: ", "bold red"), printable(message)))


def print_warning(message: str) -> None:
    error_console.print(Text.assemble(("warning: ", "bold yellow"), printable(message)))


def print_note(message: str) -> None:
    error_console.print(one_line(message), style="dim")


def print_table(headings: list[str], rows: list[list[str]], *, whole: str = "") -> None:
    """Prints a table in which no cell is cut short. A pipe gets one line a row.

    The column with the heading `whole` is the last to be folded in a narrow terminal, so that its cells can be copied.
    """
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        widest = max((len(row[index]) for row in rows), default=0)
        has_room = widest + _NARROWEST * (len(headings) - 1) <= console.width
        table.add_column(heading, overflow="fold", no_wrap=heading == whole and has_room)
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    target = console if console.is_terminal else Console(width=10_000)
    target.print(table)


@contextmanager
def progress_bar(name: str) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that takes a stage, such as "downloading", and how much of it is done, from 0 to 1."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=error_console, transient=True, disable=not error_console.is_terminal) as bar:
        task = bar.add_task("", total=1, visible=False)
        shown = ""

        def report(stage: str, fraction: float) -> None:
            nonlocal shown
            label = f"{stage.capitalize()} {one_line(name)}"
            if label != shown and not error_console.is_terminal:
                error_console.print(f"{label} ...")
            shown = label
            bar.update(task, description=label, completed=fraction, visible=True)

        yield report
