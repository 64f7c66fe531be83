"""`service`: runs the server in the background from login."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamaserve.cli.terminal import print_line, print_note

if TYPE_CHECKING:
    from llamaserve.cli.service.control import LoginService

service = typer.Typer(
    help="Run the server in the background from login, for this user.", no_args_is_help=True, rich_markup_mode=None
)


@service.command()
def install(
    only_print: Annotated[bool, typer.Option("--print", help="Print what the system would get, and stop.")] = False,
) -> None:
    """Start the server now and at each login, with this terminal's LLAMASERVE_* variables."""
    if only_print:
        print(_service().manager.definition(), end="")
    else:
        _service().install()


@service.command()
def start() -> None:
    """Start the service, and wait until it answers."""
    _service().start()


@service.command()
def stop() -> None:
    """Stop the service until the next login. Running replies may finish."""
    _service().stop()


@service.command()
def status() -> None:
    """Say whether the service runs, with its address, catalog and log. The exit status is 1 if it does not."""
    raise typer.Exit(0 if _service().status() else 1)


@service.command()
def logs(
    lines: Annotated[int, typer.Option("-n", "--lines", min=1, metavar="COUNT", help="How many lines.")] = 50,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing new lines.")] = False,
) -> None:
    """Print the end of the service's log."""
    from llamaserve.cli.service.control import read_log

    path = _service().files.log
    if not path.exists():
        print_note(f"The service has written no log yet. It will be {path}")
    for line in read_log(path, lines, follow=follow):
        print_line(line)


@service.command()
def uninstall() -> None:
    """Stop the service, and no longer start it at login."""
    _service().uninstall()


@service.command(hidden=True)
def run(folder: Path) -> None:
    """Be the service's process. The system runs this."""
    from llamaserve.cli.service.run import run_service
    from llamaserve.cli.service.state import ServiceFiles

    run_service(ServiceFiles(folder.absolute()))


def _service() -> "LoginService":
    from llamaserve.cli.service.control import LoginService

    return LoginService(print_line)
