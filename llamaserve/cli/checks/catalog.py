"""The catalog in use, and other programs' models that it could serve."""

from collections.abc import Iterator

from llamaserve.cli.checks.finding import Finding
from llamaserve.core.errors import CatalogError
from llamaserve.registry.catalog.other_stores import store_hints
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.settings import Settings


def check_catalog(settings: Settings) -> Iterator[Finding]:
    try:
        source = CatalogSource(settings.catalog, ModelStore(settings.cache_dir))
    except CatalogError as error:
        yield Finding("fault", "catalog", error.message)
        return
    yield Finding("ok", "catalog", str(source.path))
    yield from (Finding("note", "catalog value", doubt.message) for doubt in source.lint_warnings)
    yield from (Finding("note", "other models", hint) for hint in store_hints(source.folders))
