"""Checks and measures a request's pictures, before a model is asked to read them."""

import asyncio
import hashlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from cachetools import LRUCache

from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.events import Notice
from llamaserve.core.pictures import MARK, STAND_IN, Picture
from llamaserve.core.requests import ChatRequest, CompletionRequest, Message, TextRequest
from llamaserve.settings import Settings

Request = TypeVar("Request", bound=TextRequest)

_REMEMBERED = 4096  # files. Every turn of a conversation brings its pictures again.
_OLDER_PICTURE = "[left out: an older picture]"


class PictureReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(1)  # so that one picture's pixels are in memory at a time
        self._known: LRUCache[bytes, tuple[tuple[int, int], bytes]] = LRUCache(_REMEMBERED)

    async def read(self, request: Request) -> Request:
        """The request with each picture's size and digest. In a tool's result, a bad picture is only left out."""
        request = _within_limit(request, self._settings.max_pictures)
        pictures = list(pictures_in(request))
        read: dict[str, Picture] = {}
        notices = []
        for number, (picture, is_result) in enumerate(pictures, start=1):
            try:
                read[picture.mark] = await asyncio.wrap_future(self._thread.submit(self._measured, picture))
            except InvalidRequest as error:
                message = f"Picture {number} of {len(pictures)} {error.message}"
                if not is_result:
                    raise type(error)(message, _field(request)) from None
                notices.append(Notice("ignored_content", f"A picture in a tool's result was left out. {message}"))
        return _with_only(read, request, notices)

    def _measured(self, picture: Picture) -> Picture:
        from llamaserve.core.pixels import as_rgb, open_picture  # Pillow is imported for the first picture

        file = hashlib.sha256(picture.source.encode()).digest()
        if file not in self._known:
            image = as_rgb(open_picture(picture.source, self._settings.max_picture_pixels))
            digest = hashlib.sha256(repr(image.size).encode())
            digest.update(image.tobytes())
            self._known[file] = image.size, digest.digest()
        size, pixels = self._known[file]
        return replace(picture, size=size, digest=pixels)


def pictures_in(request: TextRequest) -> Iterator[tuple[Picture, bool]]:
    """Yields each picture, with whether a tool returned it.

    Chat completions allow no picture in a tool's result, so agents send it in a user message before the next reply.
    """
    if isinstance(request, ChatRequest):
        follows_result = False
        for message in request.messages:
            if message.role in ("tool", "assistant"):
                follows_result = message.role == "tool"
            yield from ((picture, follows_result) for picture in message.pictures)
    elif isinstance(request, CompletionRequest):
        yield from ((part, False) for prompt in request.prompts for part in prompt if isinstance(part, Picture))


def without_pictures(request: Request, why: str) -> Request:
    """For a model that can't see. An agent can't take a tool's result out of its history, so that is no error."""
    if not all(is_result for _, is_result in pictures_in(request)):
        raise InvalidRequest(why, _field(request))
    return _with_only({}, request, [Notice("ignored_content", f"A picture in a tool's result was left out. {why}")])


def _within_limit(request: Request, limit: int) -> Request:
    """Leaves out the oldest pictures that tools returned, or raises if the user's own are too many.

    They go a quarter at a time, so that the following requests find their prompt in the cache.
    """
    pictures = list(pictures_in(request))
    if len(pictures) <= limit:
        return request
    count = f"The request has {len(pictures)} pictures, and the limit (max_pictures) is {limit}."
    results = [picture for picture, is_result in pictures if is_result]
    room = limit - (len(pictures) - len(results))
    if room <= 0:
        fix = "Send fewer, or start the server with a higher LLAMASERVE_MAX_PICTURES."
        raise LimitExceeded(f"{count} {fix}", _field(request))
    step = max(1, room // 4)
    dropped = step * math.ceil((len(results) - room) / step)
    oldest = {picture.mark for picture in results[:dropped]}
    kept = {picture.mark: picture for picture, _ in pictures if picture.mark not in oldest}
    notice = Notice("ignored_content", f"The oldest pictures that tools returned ({dropped}) were left out. {count}")
    return _with_only(kept, request, [notice], _OLDER_PICTURE)


def _with_only(
    kept: Mapping[str, Picture], request: Request, notices: list[Notice], stand_in: str = STAND_IN
) -> Request:
    def changed(message: Message) -> Message:
        gone = {picture.mark for picture in message.pictures if picture.mark not in kept}
        content = MARK.sub(lambda found: stand_in if found[0] in gone else found[0], message.content)
        pictures = tuple(kept[picture.mark] for picture in message.pictures if picture.mark in kept)
        return replace(message, content=content, pictures=pictures)

    if isinstance(request, ChatRequest):
        return replace(request, messages=tuple(map(changed, request.messages)), notices=(*request.notices, *notices))
    assert isinstance(request, CompletionRequest)
    prompts = (
        tuple(kept[part.mark] if isinstance(part, Picture) else part for part in each) for each in request.prompts
    )
    return replace(request, prompts=tuple(prompts))


def _field(request: TextRequest) -> str:
    return "messages" if isinstance(request, ChatRequest) else "prompt"
