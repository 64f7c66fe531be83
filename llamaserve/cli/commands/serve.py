from typing import Annotated, Literal

import typer

from llamaserve.cli.options import (
    CatalogOption,
    ContextOption,
    GpuLayersOption,
    HostOption,
    PortOption,
    SetOption,
    name_folder_catalog,
    overrides_from,
    settings_from,
)


def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names, GGUF paths or repos to load first.")
    ] = None,
    catalog: CatalogOption = None,
    host: HostOption = None,
    port: PortOption = None,
    disk_cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep prompts on disk across restarts, such as 10GiB.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="The key that clients must send.")] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Listen beyond loopback without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let this origin call the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Answer to this Host name too. Repeatable.")
    ] = None,
    unknown_model: Annotated[
        Literal["error", "default"] | None, typer.Option(help="What an unknown model name gets; error by default.")
    ] = None,
    context: ContextOption = None,
    gpu_layers: GpuLayersOption = None,
    keys: SetOption = None,
) -> None:
    """Serve the catalog's models over HTTP."""
    from llamaserve.cli.server import run_server

    settings = settings_from(
        models=models or None,
        catalog=catalog,
        host=host,
        port=port,
        disk_cache=disk_cache,
        api_key=api_key,
        no_auth=no_auth or None,
        allow_origin=allow_origin or None,
        allow_host=allow_host or None,
        unknown_model=unknown_model,
        overrides=overrides_from(context, gpu_layers, keys),
    )
    name_folder_catalog(settings)
    run_server(settings)
