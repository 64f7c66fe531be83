"""`pull`, `list` and `rm`. They work on the cache folder, whether or not a server is running."""

from typing import TYPE_CHECKING, Annotated

import typer

from llamaserve.cli.options import CatalogOption, ModelArgument, report_folder_catalog, settings_from
from llamaserve.cli.terminal import console, error_console, print_warning, progress_bar
from llamaserve.core.text import one_line
from llamaserve.core.units import format_size

if TYPE_CHECKING:
    from pathlib import Path

    from llamaserve.registry.catalog.source import CatalogSource
    from llamaserve.registry.downloads.store import ModelStore

ForceOption = Annotated[bool, typer.Option("--force", help="Delete the files even if other entries use them.")]


def pull(model: ModelArgument, catalog: CatalogOption = None) -> None:
    """Download a model, convert it if need be, and print its GGUF's path."""
    from llamaserve.registry.repo import HubUnavailable

    source, store = open_catalog(catalog, model)
    spec = source.current().find(source.extra_names[0])
    with progress_bar(spec.name) as report:
        try:
            files = store.pull(spec, report, print_warning)
        except HubUnavailable as error:
            if not store.files_if_weights_exist(spec):
                raise
            files = store.fetch(spec, report)
            print_warning(
                f"{spec.name} is on disk, but its repo could not be asked for a projector or head. {error.message}"
            )
    console.print(one_line(str(files.path)))


def rm(model: ModelArgument, catalog: CatalogOption = None, force: ForceOption = False) -> None:
    """Delete what llamaserve downloaded or made for a model. Your own files stay, and those that other entries use."""
    from llamaserve.registry.downloads.removal import list_users

    source, store = open_catalog(catalog, model)
    spec = source.current().find(source.extra_names[0])
    removal = store.remove(spec, source.current().models.values(), force=force)
    console.print(f"Removed {one_line(spec.name)}, which freed {format_size(removal.freed)}.")
    if removal.users:
        error_console.print(one_line(f"Some files stay, which other entries use: {list_users(removal.users)}."))
    elif removal.kept:
        error_console.print("Some files stay: llamaserve did not download them, or something else uses them.")


def list_models(catalog: CatalogOption = None) -> None:
    """List the models with their sizes and purposes, and which of them fit in the memory that is free now."""
    from llamaserve.cli.model_list import print_models
    from llamaserve.registry.catalog.other_stores import store_hints

    source, store = open_catalog(catalog)
    listed = source.current()
    print_models(source, store)
    error_console.print(one_line(f"The catalog is {source.path}"))
    if not any(map(store.files_if_weights_exist, listed.models.values())):
        for hint in store_hints(source.folders):
            error_console.print(one_line(hint))


def open_catalog(catalog: "Path | None", *models: str) -> "tuple[CatalogSource, ModelStore]":
    """Returns the catalog, with entries added for these paths or repos, and the store of their files."""
    from llamaserve.registry.catalog.source import CatalogSource
    from llamaserve.registry.downloads.store import ModelStore

    settings = settings_from(catalog=catalog)
    report_folder_catalog(settings)
    store = ModelStore(settings.cache_dir)
    return CatalogSource(settings.catalog, store, models), store
