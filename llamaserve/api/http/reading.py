"""From a request's bytes to its model, with every limit checked before it can cost memory."""

import asyncio
import gzip
import io
import re
import zlib
from array import array
from itertools import accumulate

import zstandard
from starlette.requests import Request

from llamaserve.api.encoding import Json, from_json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.body_budget import BodyShare
from llamaserve.api.http.errors import BodyTooLarge, UnknownEncoding
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.settings import Settings

_SMALL_BODY = 2**18  # needs no share of the budget
_STALL_SECONDS = 30  # for an upload that holds a share
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = re.compile(rb'"[^"]*"')
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


async def read_body(request: Request, model: type[Body], settings: Settings, share: BodyShare) -> Body:
    limit, encoding = settings.max_body, request.headers.get("content-encoding", "").strip().lower()
    raw = await _read_bytes(request, limit, share, is_packed=bool(encoding))
    if encoding:
        try:
            raw = await asyncio.to_thread(_decompress, raw, encoding, min(limit, _SMALL_BODY))
        except BodyTooLarge:
            await share.take(limit)
            raw = await asyncio.to_thread(_decompress, raw, encoding, limit)
    share.shrink(len(raw))

    def parse() -> Body:
        return model.parse(parse_json(raw, settings))

    # A big body is parsed on a thread, so that other clients' streams go on.
    return await asyncio.to_thread(parse) if len(raw) > _SMALL_BODY else parse()


def parse_json(raw: bytes, settings: Settings) -> Json:
    _check_shape(raw, settings)
    try:
        data = from_json(raw.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return data


async def _read_bytes(request: Request, limit: int, share: BodyShare, *, is_packed: bool) -> bytes:
    if (declared := int(request.headers.get("content-length", 0))) > limit:
        raise _too_large(limit)
    body = io.BytesIO()
    try:
        async with asyncio.timeout(None) as stall:
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > limit:
                    raise _too_large(limit)
                if body.tell() > _SMALL_BODY:
                    await share.take(limit if is_packed else declared or limit)
                    stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
    except TimeoutError:
        raise InvalidRequest(f"No more of the body came for {_STALL_SECONDS} s. Send the request again.") from None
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
