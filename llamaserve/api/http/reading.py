"""Reads a request's bytes into its `Body`, and checks each limit before it can cost memory."""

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
from llamaserve.api.http.errors import BodyTooLarge, HttpError
from llamaserve.core.errors import InvalidRequest, LimitExceeded, QueueFull
from llamaserve.settings import Settings

# These three were chosen by hand.
_SMALL_BODY = 2**18  # bytes up to which a body needs no share of the budget
_BUDGET_WAIT_SECONDS = 30
_STALL_SECONDS = 30  # for an upload that holds a share
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = re.compile(rb'"[^"]*"')
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes


class BodyBudget:
    """The bytes that all large bodies may take at once, each from its first bytes until its reply has ended."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self.freed = asyncio.Event()


class BodyShare:
    """The bytes of the budget that one request holds."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self.size = 0

    async def take(self, size: int) -> None:
        """Waits for `size` free bytes and holds them. Later calls do nothing, since waiting for more could deadlock."""
        if self.size:
            return
        size = min(size, self._budget.size)
        try:
            async with asyncio.timeout(_BUDGET_WAIT_SECONDS):
                while self._budget.free < size:
                    await self._budget.freed.wait()
                    self._budget.freed.clear()
        except TimeoutError:
            raise QueueFull(
                f"Other large requests hold the {self._budget.size} bytes that bodies may take at once (max_bodies). "
                "Try again shortly, or start the server with a higher LLAMASERVE_MAX_BODIES."
            ) from None
        self._budget.free -= size
        self.size = size

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes, and wakes the requests that wait."""
        if size < self.size:
            self._budget.free += self.size - size
            self.size = size
            self._budget.freed.set()


async def read_body(request: Request, model: type[Body], settings: Settings, share: BodyShare) -> Body:
    limit = settings.max_body
    encoding = request.headers.get("content-encoding", "").strip().lower()
    raw = await _read_bytes(request, limit, share, is_compressed=bool(encoding))
    if encoding:  # one that stays small when it is decompressed needs no share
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
    _check_structure(raw, settings)
    try:
        data = from_json(raw.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return data


async def _read_bytes(request: Request, limit: int, share: BodyShare, *, is_compressed: bool) -> bytes:
    declared = int(request.headers.get("content-length", 0))
    if declared > limit:
        raise _too_large(limit)
    expected = declared if declared and not is_compressed else limit
    body = io.BytesIO()
    try:
        async with asyncio.timeout(None) as stall:
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > limit:
                    raise _too_large(limit)
                if body.tell() > _SMALL_BODY:
                    await share.take(expected)
                    stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
    except TimeoutError:
        raise InvalidRequest(f"No more of the body came for {_STALL_SECONDS} s. Send the request again.") from None
    return body.getvalue()


def _decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    try:
        match encoding:
            case "identity":
                return raw
            case "gzip":
                raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
            case "zstd":
                raw = zstandard.ZstdDecompressor().stream_reader(raw, read_across_frames=True).read(limit + 1)
            case _:
                raise HttpError(
                    415, "invalid_request", "This Content-Encoding is not supported. Use gzip, zstd or none."
                )
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise InvalidRequest(f"The body is not valid {encoding}, though Content-Encoding says so.") from None
    if len(raw) > limit:
        raise _too_large(limit)
    return raw


def _check_structure(raw: bytes, settings: Settings) -> None:
    """Checks JSON's depth and counts from its punctuation, since parsing `[[],[],...]` takes 30 times its size."""
    punctuation = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    _check_limit(punctuation.count(b'"') // 2, settings.max_values, "values", "max_values")
    punctuation = _STRING.sub(b"", punctuation.replace(b'""', b""))
    steps = punctuation.translate(_DEPTH_STEPS, b'",')
    depth = max(accumulate(array("b", steps[: 2 * settings.max_objects])), default=0)
    _check_limit(depth, settings.max_nesting, "levels of nesting", "max_nesting")
    _check_limit(steps.count(1), settings.max_objects, "objects and arrays", "max_objects")
    _check_limit(punctuation.count(b","), settings.max_values, "values", "max_values")


def _check_limit(count: int, limit: int, what: str, setting: str) -> None:
    if count > limit:
        raise LimitExceeded(f"The body has more than {limit} {what}. {_how_to_raise(setting)}")


def _too_large(limit: int) -> BodyTooLarge:
    return BodyTooLarge(f"The body is larger than {limit} bytes. {_how_to_raise('max_body')}")


def _how_to_raise(setting: str) -> str:
    return f"Send less, or raise the server's {setting} (LLAMASERVE_{setting.upper()})."
