"""The overview of a command's MODEL, which is fetched first if need be."""

from llamaserve.chat.format import ChatFormat
from llamaserve.cli.options import name_folder_catalog
from llamaserve.cli.terminal import progress_bar
from llamaserve.registry.catalog.source import resolve
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from llamaserve.service.overview import Overview
from llamaserve.settings import Settings


def look_at(model: str, settings: Settings, vram: int | None = None) -> Overview:
    name_folder_catalog(settings)
    store, planner = ModelStore(settings.cache_dir), Planner(settings.cache_dir, settings.ram_cache)
    spec = resolve(model, settings.catalog, store, settings.overrides)
    with progress_bar(spec.name) as report:
        files = store.fetch(spec, report)
    info = planner.describe(files, spec)
    return Overview(
        spec, info, planner.plan(spec, files, vram), ChatFormat(spec, info) if info.kind == "chat" else None
    )
