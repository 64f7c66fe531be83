"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamaserve.cli.terminal import print_note
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.model.overrides import Override
from llamaserve.core.units import parse_size

if TYPE_CHECKING:
    from llamaserve.settings import Settings

_MODEL_HELP = "A catalog name, a GGUF path or owner/repo[:QUANT]."

CatalogOption = Annotated[Path | None, typer.Option("--catalog", metavar="FILE", help="The catalog file.")]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
OptionalModelArgument = Annotated[str | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP)]
HostOption = Annotated[str | None, typer.Option("--host", help="The server's address; 127.0.0.1 by default.")]
PortOption = Annotated[int | None, typer.Option("--port", help="The server's port; 8080 by default.")]
ContextOption = Annotated[
    str | None, typer.Option("-c", "--context", metavar="TOKENS", help="The model's context, such as 8192 or 8k.")
]
GpuLayersOption = Annotated[
    str | None, typer.Option("-ngl", "--gpu-layers", metavar="COUNT", help="Layers on the GPU: a number, all or auto.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any catalog key for the model. Repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _parse_vram(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    if 0 < size < 1024:
        raise typer.BadParameter(f"that is {size} bytes; write a unit, as in {size}GiB")
    return size


VramOption = Annotated[
    int | None, typer.Option(parser=_parse_vram, metavar="SIZE", help="Plan for a card of this size, such as 6GiB.")
]


def overrides_from(context: str | None, gpu_layers: str | None, keys: list[str] | None) -> list[Override] | None:
    """Returns the catalog keys that the flags set for the command's model, or None if they set none."""
    named = ("context", context, "--context"), ("gpu_layers", gpu_layers, "--gpu-layers")
    overrides = [Override(key, text, flag) for key, text, flag in named if text is not None]
    for pair in keys or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"--set takes KEY=VALUE, as in --set temperature=0.2, and {pair[:100]!r} has no =.")
        overrides.append(Override(key, text, "--set"))
    return overrides or None


def settings_from(**flags: Any) -> "Settings":
    """Returns the settings from the flags that were given, and else from the LLAMASERVE_* variables."""
    from pydantic import ValidationError

    from llamaserve.settings import Settings

    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        source = f"--{name.replace('_', '-')}" if name in given else f"LLAMASERVE_{name.upper()}"
        raise InvalidRequest(f"{source}: {problem['msg'].removeprefix('Value error, ')}.") from None


def report_folder_catalog(settings: "Settings") -> None:
    """Says on standard error what became of a `models.yaml` in the current folder, which the user may not know of."""
    from llamaserve.registry.catalog.places import catalog_places, choose_catalog, is_from_folder, why_passed_over

    places = catalog_places(settings.catalog)
    found = places[0]
    if settings.catalog or not is_from_folder(found) or not os.path.exists(found):  # noqa: PTH110  (Path's can raise)
        return
    if choose_catalog(places) == found:
        print_note(f"Using the catalog in this folder: {found}")
    elif reason := why_passed_over(found):
        print_note(f"Passing over {found}, which is not a llamaserve catalog. {reason}")
