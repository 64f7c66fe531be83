"""Checks and measures a request's pictures, before a model is asked to read them."""

import asyncio
import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from cachetools import LRUCache

from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, CompletionRequest, Message, TextRequest
from llamaserve.settings import Settings

Request = TypeVar("Request", bound=TextRequest)

_REMEMBERED = 4096  # files. Every turn of a conversation brings its pictures again.
_STAND_IN = "[left out: not text]"


class PictureReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._thread = ThreadPoolExecutor(1)  # so that one picture's pixels are in memory at a time
        self._known: LRUCache[bytes, tuple[tuple[int, int], bytes]] = LRUCache(_REMEMBERED)

    async def read(self, request: Request) -> Request:
        """The request with each picture's size and digest. In a tool's result, a bad picture is only left out."""
        pictures, limit = list(pictures_in(request)), self._settings.max_pictures
        if len(pictures) > limit:
            raise LimitExceeded(
                f"The request has {len(pictures)} pictures, and the limit (max_pictures) is {limit}. "
                "Send fewer, or start the server with a higher LLAMASERVE_MAX_PICTURES.",
                _field(request),
            )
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
    """Each with whether a tool returned it."""
    if isinstance(request, ChatRequest):
        yield from ((picture, each.role == "tool") for each in request.messages for picture in each.pictures)
    elif isinstance(request, CompletionRequest):
        yield from ((part, False) for prompt in request.prompts for part in prompt if isinstance(part, Picture))


def without_pictures(request: Request, why: str) -> Request:
    """For a model that can't see. An agent can't take a tool's result out of its history, so that is no error."""
    if not all(is_result for _, is_result in pictures_in(request)):
        raise InvalidRequest(why, _field(request))
    return _with_only({}, request, [Notice("ignored_content", f"A picture in a tool's result was left out. {why}")])


def _with_only(kept: Mapping[str, Picture], request: Request, notices: list[Notice]) -> Request:
    def changed(message: Message) -> Message:
        content = message.content
        for picture in message.pictures:
            content = content if picture.mark in kept else content.replace(picture.mark, _STAND_IN)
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
