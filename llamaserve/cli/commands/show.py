"""`show`: every setting in force with its source, the end markers and the memory plan."""

import json
from typing import Annotated

import typer

from llamaserve.cli import options
from llamaserve.cli.terminal import print_warning
from llamaserve.core.text import printable

_SAMPLE = "Hello"


def show(
    model: options.ModelArgument,
    text: Annotated[str, typer.Argument(metavar="[TEXT]", help="With --prompt: the user's message.")] = _SAMPLE,
    prompt: Annotated[bool, typer.Option("--prompt", help="Print the prompt as the model will get it.")] = False,
    vram: options.VramOption = None,
    as_json: options.JsonOption = False,
    catalog: options.CatalogOption = None,
    context: options.ContextOption = None,
    gpu_layers: options.GpuLayersOption = None,
    keys: options.SetOption = None,
) -> None:
    """Print every setting in force with its source, the end markers and the memory plan. It downloads nothing."""
    from llamaserve.cli.overview import describe_model, print_overview
    from llamaserve.cli.previews import print_preview
    from llamaserve.registry.preview.previewer import Preview
    from llamaserve.service import previews
    from llamaserve.service.overview import as_data

    if text != _SAMPLE and not prompt:
        raise typer.BadParameter("a message needs --prompt", param_hint="TEXT")
    settings = options.settings_from(catalog=catalog, overrides=options.overrides_from(context, gpu_layers, keys))
    overview = describe_model(model, settings, vram, needs_files=prompt)
    if isinstance(overview, Preview):
        if as_json:
            print(json.dumps({"downloaded": False} | previews.as_data(overview), indent=2))
        else:
            print_preview(overview)
    elif prompt:
        shown = overview.prompt_for(text)
        print(json.dumps({"prompt": shown}) if as_json else printable(shown))
    elif as_json:
        print(json.dumps(as_data(overview), indent=2))
    else:
        print_overview(overview)
        for notice in overview.notices:
            print_warning(notice.message)
