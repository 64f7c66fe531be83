"""The `llamaserve` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
from typing import Annotated

import typer

from llamaserve.cli.commands.catalog import catalog
from llamaserve.cli.commands.chat import RUN_HELP, chat
from llamaserve.cli.commands.doctor import doctor
from llamaserve.cli.commands.engine import engine
from llamaserve.cli.commands.launch import launch
from llamaserve.cli.commands.models import list_models, pull, rm
from llamaserve.cli.commands.node import node
from llamaserve.cli.commands.running import ps, stop
from llamaserve.cli.commands.search import search
from llamaserve.cli.commands.serve import serve
from llamaserve.cli.commands.service import service
from llamaserve.cli.commands.show import show
from llamaserve.cli.terminal import console, print_error, set_up_streams
from llamaserve.core.errors import LlamaserveError


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        console.print(f"llamaserve {version('llamaserve')}")
        raise typer.Exit


def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A local chat server on llama.cpp whose replies end where the model meant them to."""


app = typer.Typer(
    callback=_top_level,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve)
app.command()(chat)
app.command("run", help=RUN_HELP)(chat)
app.command()(launch)
app.command()(search)
app.command()(pull)
app.command("list")(list_models)
app.command()(rm)
app.command()(catalog)
app.command()(ps)
app.command()(stop)
app.command()(show)
app.command()(doctor)
app.command()(node)
app.add_typer(service, name="service")
app.add_typer(engine, name="engine")


def main() -> None:
    set_up_streams()
    try:
        app(prog_name="llamaserve")
    except LlamaserveError as error:
        print_error(error.message)
        sys.exit(1)
