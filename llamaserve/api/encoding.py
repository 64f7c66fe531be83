"""Reads and writes JSON, and frames it as server-sent events or as lines."""

import io
import json
import math
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from starlette.responses import Response

from llamaserve.core.events import Notice

Json = dict[str, Any]

# ASCII only, because some clients also split a stream's lines at U+0085 and U+2028.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
to_json = _ENCODER.encode


def from_json(text: str) -> Any:
    """Parses JSON strictly. Raises ValueError for anything else, NaN and infinities included."""
    try:
        return json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]!r} is not a finite number")
    return number


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def large_response(body: object, limit: int, too_large: Exception) -> Response:
    """Encodes a JSON response piece by piece, and raises `too_large` once it passes `limit` bytes.

    It is meant to run on a thread, where the faster `to_json` would hold the GIL until it had finished.
    """
    written = io.BytesIO()
    for piece in _ENCODER.iterencode(body):
        written.write(piece.encode())
        if written.tell() > limit:
            raise too_large
    return Response(written.getbuffer(), media_type="application/json")


def sse(data: Json, event: str | None = None) -> str:
    return f"event: {event}\ndata: {to_json(data)}\n\n" if event else f"data: {to_json(data)}\n\n"


def json_line(data: Json) -> str:
    return to_json(data) + "\n"


def warnings_field(notices: Iterable[Notice]) -> Json:
    """Returns a reply's `warnings` field, or no field when there are no notices."""
    listed = [{"code": notice.code, "message": notice.message} for notice in notices]
    return {"warnings": listed} if listed else {}


def without_nulls(fields: Json) -> Json:
    """Drops the fields that are None, since clients cope with a missing number better than with null."""
    return {name: value for name, value in fields.items() if value is not None}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
