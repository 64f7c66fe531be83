"""`launch`: runs a coding agent against the server."""

from enum import StrEnum
from typing import Annotated

import typer

from llamaserve.cli import options
from llamaserve.cli.launch.agents import AGENTS

AgentName = StrEnum("AgentName", list(AGENTS))  # type: ignore[misc]
_MODEL_HELP = "A catalog name, a GGUF path or owner/repo[:QUANT]; the default model otherwise."


def launch(
    agent: Annotated[AgentName, typer.Argument(metavar="AGENT", help=f"One of {', '.join(AGENTS)}.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="These go to the agent.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Print the agent's settings, and don't run it.")] = False,
    catalog: options.CatalogOption = None,
    host: options.HostOption = None,
    port: options.PortOption = None,
) -> None:
    """Run a coding agent with a local model. It starts a server if none is running."""
    from llamaserve.cli.launch.run import launch_agent

    settings = options.settings_from(catalog=catalog, host=host, port=port)
    status = launch_agent(
        agent.value, model, arguments or [], settings, own_catalog=bool(catalog), only_print=only_print
    )
    raise typer.Exit(status)
