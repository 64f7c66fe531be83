"""`show`: every setting in force with its source, the end markers and the memory plan."""

import json
from typing import Annotated

import typer

from llamaserve.cli import options
from llamaserve.cli.terminal import print_warning
from llamaserve.core.text import printable
from llamaserve.core.units import parse_size

_SAMPLE = "Hello"


def _parse_vram(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if 0 < size < 1024:
        raise typer.BadParameter(f"that is {size} bytes; write a unit, as in {size}GiB")
    return size


def show(
    model: options.ModelArgument,
    text: Annotated[str, typer.Argument(metavar="[TEXT]", help="With --prompt: the user's message.")] = _SAMPLE,
    prompt: Annotated[bool, typer.Option("--prompt", help="Print the prompt as the model will get it.")] = False,
    vram: Annotated[
        int | None, typer.Option(parser=_parse_vram, metavar="SIZE", help="Plan for a card of this size, such as 6GiB.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    catalog: options.CatalogOption = None,
    context: options.ContextOption = None,
    gpu_layers: options.GpuLayersOption = None,
    keys: options.SetOption = None,
) -> None:
    """Print every setting in force with its source, the end markers and the memory plan."""
    from llamaserve.cli.overview import build_overview, print_overview
    from llamaserve.service.overview import as_data

    if text != _SAMPLE and not prompt:
        raise typer.BadParameter("a message needs --prompt", param_hint="TEXT")
    settings = options.settings_from(catalog=catalog, overrides=options.overrides_from(context, gpu_layers, keys))
    overview = build_overview(model, settings, vram)
    if prompt:
        shown = overview.prompt_for(text)
        print(json.dumps({"prompt": shown}) if as_json else printable(shown))
    elif as_json:
        print(json.dumps(as_data(overview), indent=2))
    else:
        print_overview(overview)
        for notice in overview.notices:
            print_warning(notice.message)
