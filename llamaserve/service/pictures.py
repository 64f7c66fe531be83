"""Checks and measures a request's pictures, before a model is asked to read them."""

import asyncio
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cachetools import LRUCache

from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.pictures import MARK, STAND_IN, Picture
from llamaserve.core.requests import ChatRequest, CompletionRequest, Message
from llamaserve.registry.downloads.companions import projectors_near
from llamaserve.service.admission import Request
from llamaserve.settings import Settings

_REMEMBERED = 4096  # files. Every turn of a conversation brings its pictures again.
_MOST_MODELS_NAMED = 10
_OLDER_PICTURE = "[left out: an older picture]"


class PictureReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.thread = ThreadPoolExecutor(1)  # decodes every picture, so that only one's pixels are in memory at a time
        self._known: LRUCache[bytes, tuple[tuple[int, int], bytes]] = LRUCache(_REMEMBERED)

    def close(self) -> None:
        """Ends the thread once it has done its work. The next picture, as after a second start, begins another."""
        self.thread.shutdown(wait=False)
        self.thread = ThreadPoolExecutor(1)

    async def read(self, request: Request) -> Request:
        """Returns the request with each picture's size and digest. A bad picture is refused, unless a tool sent it."""
        request = _limit_pictures(request, self._settings.max_pictures)
        pictures = list(pictures_in(request))
        read: dict[str, Picture] = {}
        notices = []
        for number, (picture, from_tool) in enumerate(pictures, start=1):
            try:
                read[picture.mark] = await asyncio.wrap_future(self.thread.submit(self._measure, picture))
            except InvalidRequest as error:
                message = f"Picture {number} of {len(pictures)} {error.message}"
                if not from_tool:
                    raise type(error)(message, _param(request)) from None
                notices.append(Notice("ignored_content", f"A picture in a tool's result was left out. {message}"))
        return _keep_pictures(read, request, notices)

    def _measure(self, picture: Picture) -> Picture:
        """Decodes a picture, and returns it with its size and the hash of its pixels."""
        from llamaserve.core.pixels import as_rgb, open_picture  # Pillow is imported for the first picture

        file = hashlib.sha256(picture.source.encode()).digest()
        if file not in self._known:
            image = as_rgb(open_picture(picture.source, self._settings.max_picture_pixels))
            digest = hashlib.sha256(repr(image.size).encode())
            digest.update(image.tobytes())
            self._known[file] = image.size, digest.digest()
        size, pixels = self._known[file]
        return replace(picture, size=size, digest=pixels)


def with_origins(messages: Sequence[Message]) -> Iterator[tuple[Message, bool]]:
    """Yields each message, with whether its pictures and files come from a tool.

    Chat completions allow neither in a tool's result, so agents send them in a user message before the next reply.
    """
    follows_result = False
    for message in messages:
        if message.role in ("tool", "assistant"):
            follows_result = message.role == "tool"
        yield message, follows_result


def pictures_in(request: object) -> Iterator[tuple[Picture, bool]]:
    """Yields each picture, with whether a tool returned it."""
    if isinstance(request, ChatRequest):
        for message, from_tool in with_origins(request.messages):
            yield from ((picture, from_tool) for picture in message.pictures)
    elif isinstance(request, CompletionRequest):
        yield from ((part, False) for prompt in request.prompts for part in prompt if isinstance(part, Picture))


def without_pictures(request: Request, why: str) -> Request:
    """Refuses pictures for a model without vision, or leaves them out if all came from tools.

    An agent can't take a tool's result out of its history, so an error would end its session.
    """
    if not all(from_tool for _, from_tool in pictures_in(request)):
        raise InvalidRequest(why, _param(request))
    return _keep_pictures({}, request, [Notice("ignored_content", f"A picture in a tool's result was left out. {why}")])


def no_vision_message(spec: ModelSpec, download_error: str | None, vision_models: Sequence[str]) -> str:
    """Says why a model has no projector, and which models have one. It reads the disk."""
    if spec.projector == "none":
        cause = "its catalog entry says `projector: none`."
    elif download_error:
        cause = f"it has no projector on disk, and its repo could not be asked for one. {download_error}"
    elif spec.path and (near := projectors_near(spec.path)):
        cause = (
            f"{near[0].name} lies beside it, but the files' names and metadata don't show that it is this model's "
            "projector. If it is, name it with `projector:` in the catalog."
        )
    else:
        cause = "it has no projector. If it is a vision model, name its own with `projector:` in the catalog."
    others = (
        f"These models can see: {', '.join(vision_models[:_MOST_MODELS_NAMED])}."
        if vision_models
        else "No model on this server's disk can. Of the shipped ones, qwen3.5-4b, gemma-4-e2b and smolvlm-256m do."
    )
    return f"'{spec.name}' can't see pictures, and reads text only: {cause} {others}"


def _limit_pictures(request: Request, limit: int) -> Request:
    """Leaves out the oldest pictures that tools returned, or raises if the user's own are too many.

    They go a quarter at a time, so that the following requests find their prompt in the cache.
    """
    pictures = list(pictures_in(request))
    if len(pictures) <= limit:
        return request
    count = f"The request has {len(pictures)} pictures, and the limit (max_pictures) is {limit}."
    results = [picture for picture, from_tool in pictures if from_tool]
    allowed = limit - (len(pictures) - len(results))
    if allowed <= 0:
        fix = "Send fewer, or start the server with a higher LLAMASERVE_MAX_PICTURES."
        raise LimitExceeded(f"{count} {fix}", _param(request))
    step = max(1, allowed // 4)
    dropped = step * math.ceil((len(results) - allowed) / step)
    oldest = {picture.mark for picture in results[:dropped]}
    kept = {picture.mark: picture for picture, _ in pictures if picture.mark not in oldest}
    notice = Notice("ignored_content", f"The oldest pictures that tools returned ({dropped}) were left out. {count}")
    return _keep_pictures(kept, request, [notice], _OLDER_PICTURE)


def _keep_pictures(
    kept: Mapping[str, Picture], request: Request, notices: list[Notice], stand_in: str = STAND_IN
) -> Request:
    """Returns the request with only the `kept` pictures, which are given by mark, and `stand_in` for the others."""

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


def _param(request: object) -> str:
    """Returns the field that an error about a picture names."""
    return "messages" if isinstance(request, ChatRequest) else "prompt"
