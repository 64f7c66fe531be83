"""From a request's bytes to JSON, with every limit checked before it can cost memory."""

import gzip
import io
import re
import zlib
from array import array
from itertools import accumulate

import zstandard
from pydantic_core import from_json
from starlette.requests import Request

from llamaserve.api.encoding import Json
from llamaserve.api.errors import BodyTooLarge, UnknownEncoding
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.settings import Settings

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = re.compile(rb'"[^"]*"')
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def read_json(request: Request, settings: Settings) -> Json:
    raw = await _read_bytes(request, settings.max_body)
    raw = _decompress(raw, request.headers.get("content-encoding", "").strip().lower(), settings.max_body)
    _check_shape(raw, settings)
    try:
        data = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        hint = "NaN, Infinity and half of a surrogate pair are not JSON either."
        raise InvalidRequest(f"The body is not valid JSON: {error}. {hint}") from None
    if not isinstance(data, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return data


async def _read_bytes(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    body = io.BytesIO()
    async for chunk in request.stream():
        body.write(chunk)
        if body.tell() > limit:
            raise _too_large(limit)
    return body.getvalue()


def _decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    try:
        match encoding:
            case "" | "identity":
                return raw
            case "gzip":
                raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
            case "zstd":
                raw = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True).read(limit + 1)
            case _:
                raise UnknownEncoding("This Content-Encoding is not supported. Use gzip, zstd or none.")
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise InvalidRequest(f"The body is not valid {encoding}, though Content-Encoding says so.") from None
    if len(raw) > limit:
        raise _too_large(limit)
    return raw


def _check_shape(raw: bytes, settings: Settings) -> None:
    """Measures JSON by its punctuation, since parsing `[[],[],...]` takes thirty times its size."""
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    _check(marks.count(b'"') // 2, settings.max_values, "values", "max_values")
    marks = _STRING.sub(b"", marks.replace(b'""', b""))
    steps = marks.translate(_DEPTH_STEPS, b'",')
    depth = max(accumulate(array("b", steps[: 2 * settings.max_objects])), default=0)
    _check(depth, settings.max_nesting, "levels of nesting", "max_nesting")
    _check(steps.count(1), settings.max_objects, "objects and arrays", "max_objects")
    _check(marks.count(b","), settings.max_values, "values", "max_values")


def _check(count: int, limit: int, what: str, setting: str) -> None:
    if count > limit:
        raise LimitExceeded(f"The body has more than {limit} {what}. {_how_to_raise(setting)}")


def _too_large(limit: int) -> BodyTooLarge:
    return BodyTooLarge(f"The body is larger than {limit} bytes. {_how_to_raise('max_body')}")


def _how_to_raise(setting: str) -> str:
    return f"Send less, or raise the server's {setting} (LLAMASERVE_{setting.upper()})."
