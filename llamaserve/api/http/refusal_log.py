"""Logs a refused request, since most apps hide an error's text. Nothing of its path's parameters or body is kept."""

import re
from collections.abc import Iterable

from llamaserve.api.http.errors import log
from llamaserve.core.errors import InvalidRequest, LlamaserveError
from llamaserve.core.text import one_line

_QUOTED = re.compile(r"(?s)(?<!\w)['\"].*")  # to the end, since a long value is cut before its closing quote


def log_refusal(method: str, route_path: str, error: LlamaserveError) -> None:
    """Logs the route and the cause. A message about a bad field may quote its value, so it ends at the first quote."""
    cause = _QUOTED.sub("...", error.message) if type(error) is InvalidRequest else error.message
    log.warning("%s", one_line(f"Refused {method} {route_path}: {cause}"))


def masked_path(path: str, route_paths: Iterable[str]) -> str:
    """Returns the path with `*` for each segment that no route has, which may be an id or a key."""
    known = {segment for route_path in route_paths for segment in route_path.split("/")}
    return "/".join(segment if segment in known else "*" for segment in path[:200].split("/"))
