"""`engine` and `engine install`."""

import json
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from llamaserve.cli.options import JsonOption, settings_from
from llamaserve.cli.terminal import console, print_line
from llamaserve.core.units import format_size

engine = typer.Typer(rich_markup_mode=None)
EngineChoice = StrEnum("EngineChoice", ["auto", "cpu", "cuda", "vulkan", "metal", "rocm", "source", "kernels"])
_KINDS = (
    "auto, the default, takes the best that works. cpu, cuda, vulkan, metal and rocm are prebuilt. source compiles. "
    "kernels builds only llamaserve's own CPU kernels."
)


@engine.callback(invoke_without_command=True)
def show_engine(context: typer.Context, as_json: JsonOption = False) -> None:
    """Show the installed engine and the devices that it sees, or install another."""
    if context.invoked_subcommand:
        return
    from llamaserve.install.status import engine_status

    status = engine_status()
    if as_json:
        console.print(json.dumps(asdict(status), indent=2))
    else:
        origin = {"prebuilt": "prebuilt", "source": "compiled here", "unknown": "installed with pip"}[status.origin]
        if status.version:
            print_line(f"llama-cpp-python {status.version} for {status.backend}, {origin}, in {status.folder}")
        if not status.error:
            features = [*status.features, "RPC"] if status.rpc else status.features
            print_line(f"Built with: {' '.join(features) or 'plain C'}")
            for device in status.devices:
                memory = f"{format_size(device.free)} free of {format_size(device.total)}"
                print_line(f"GPU: {device.name}, {device.description}, {memory}")
            if not status.devices:
                print_line("It sees no GPU, so models run on the CPU.")
            for timing in status.timings:
                print_line(f"Timed with a generated model, {timing}")
            print_line(status.no_kernels or "On the CPU, llamaserve's own attention and matrix kernels are in use.")
        advice = status.error or status.better
        if advice:
            print_line(advice)
    raise typer.Exit(1 if status.error else 0)


@engine.command()
def install(
    choice: Annotated[EngineChoice, typer.Argument(metavar="[KIND]", help=_KINDS)] = EngineChoice.auto,
) -> None:
    """Install an engine and prove it by running a model. If that fails, the old one stays."""
    from llamaserve.core.machine.kernels import find_library
    from llamaserve.install.installer import Installer
    from llamaserve.install.kernels import install_kernels

    if choice is EngineChoice.kernels:
        raise typer.Exit(0 if install_kernels(print_line) else 1)
    Installer(settings_from().cache_dir, print_line).install(choice.value)
    if not find_library():
        install_kernels(print_line)
