"""What can be decided about a request before its model is loaded."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from llamaserve.core.notice import Notice
from llamaserve.core.spec import ModelSpec
from llamaserve.registry.catalog import Catalog
from llamaserve.service.limits import check_limits
from llamaserve.service.surrogates import mended
from llamaserve.settings import Settings

Request = TypeVar("Request")


@dataclass(frozen=True)
class Admitted(Generic[Request]):
    request: Request
    spec: ModelSpec
    notices: tuple[Notice, ...]


def admit(request: Request, name: str | None, catalog: Catalog, settings: Settings) -> Admitted[Request]:
    """Reads the whole request, so it belongs on a thread."""
    check_limits(request, settings)
    whole, name, notices = mended(request), mended(name), []
    if whole != request:
        notices.append(Notice("invalid_unicode", "Half a character (a lone surrogate) was read as U+FFFD."))
    if settings.unknown_model == "default" and name and not catalog.get(name):
        spec = catalog.find(None)
        message = f"There is no model named {name!r:.100}, so '{spec.name}' answered (--unknown-model default)."
        notices.append(Notice("unknown_model", message))
    else:
        spec = catalog.find(name)
    return Admitted(whole, spec, tuple(notices))
