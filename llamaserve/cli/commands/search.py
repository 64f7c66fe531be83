"""`search`: our picks for this machine, or the Hub's GGUF repos that match some words."""

import json
from typing import Annotated

import typer

from llamaserve.cli import options
from llamaserve.cli.commands.models import open_catalog

WordsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[WORDS]", help="Words of a model's name, such as: qwen coder")
]


def search(
    words: WordsArgument = None,
    vram: options.VramOption = None,
    as_json: options.JsonOption = False,
    catalog: options.CatalogOption = None,
) -> None:
    """Print our picks for this machine or, with WORDS, GGUF repos on the Hub with the best quant that fits."""
    from llamaserve.cli.previews import print_search
    from llamaserve.registry.preview.previewer import Machine
    from llamaserve.registry.preview.search import search
    from llamaserve.service.previews import search_as_data

    source, store = open_catalog(catalog)
    machine = Machine.measure(vram)
    result = search(" ".join(words or ()), source, machine)
    if as_json:
        print(json.dumps(search_as_data(result, machine, store.pulled()), indent=2))
    else:
        print_search(result, machine, store.pulled())
