"""`serve`: runs the server."""

from typing import Annotated, Literal

import typer

from llamaserve.cli import options


def serve(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names, GGUF paths or repos to load first.")
    ] = None,
    catalog: options.CatalogOption = None,
    host: options.HostOption = None,
    port: options.PortOption = None,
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
        Literal["error", "default"] | None,
        typer.Option(metavar="error|default", help="What an unknown model name gets; error by default."),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning"] | None,
        typer.Option(metavar="debug|info|warning", help="How much is logged; info by default."),
    ] = None,
    context: options.ContextOption = None,
    gpu_layers: options.GpuLayersOption = None,
    catalog_keys: options.SetOption = None,
) -> None:
    """Serve the catalog's models over HTTP."""
    from llamaserve.cli.server import run_server

    settings = options.settings_from(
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
        log_level=log_level,
        overrides=options.overrides_from(context, gpu_layers, catalog_keys),
    )
    options.report_folder_catalog(settings)
    run_server(settings)
