"""Puts the text of a request's files into its messages, and their scanned pages as pictures."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace

from llamaserve.core.attachments import MARK, Attachment, as_prompt_text
from llamaserve.core.data_urls import charset, file_bytes
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.events import Notice
from llamaserve.core.pictures import Picture
from llamaserve.core.requests import ChatRequest, Message
from llamaserve.documents.document import Document
from llamaserve.documents.kinds import kind_of
from llamaserve.documents.reader import DocumentReader
from llamaserve.service.pictures import with_origins
from llamaserve.settings import Settings

WhyNoVision = Callable[[], Awaitable[str | None]]  # gives None for a model that sees. Asking may start a download.

_MOST_NAMED = 10  # pages in a message, and files in a reply's warnings


@dataclass(frozen=True)
class _Content:
    """What takes a file's place."""

    text: str
    pictures: tuple[Picture, ...] = ()
    warning: str = ""


class AttachmentReader:
    """Reads the files of one request.

    A file that can't be read is refused, unless a tool returned it. An agent can't take that out of its history, so an
    error would end its conversation. The model is told the cause instead.
    """

    def __init__(self, documents: DocumentReader, settings: Settings, why_no_vision: WhyNoVision) -> None:
        self._documents = documents
        self._settings = settings
        self._why_no_vision = why_no_vision
        self._characters = 0
        self._scans = 0

    async def read(self, request: ChatRequest) -> ChatRequest:
        contents = {}
        for number, (attachment, from_tool) in enumerate(_attachments_in(request), start=1):
            name = f"The file {attachment.name!r:.100}" if attachment.name else f"File {number}"
            try:
                contents[attachment.mark] = await self._content(attachment, name, from_tool)
            except InvalidRequest as error:
                cause = f"{name} {error.message}"
                if not from_tool:
                    raise type(error)(cause, "messages") from None
                warning = f"A file in a tool's result was left out. {cause}"
                contents[attachment.mark] = _Content(f"[left out: this file {error.message}]", warning=warning)
        warnings = [content.warning for content in contents.values() if content.warning][-_MOST_NAMED:]
        return replace(
            request,
            messages=tuple(_with_contents(message, contents) for message in request.messages),
            notices=(*request.notices, *(Notice("ignored_content", warning) for warning in warnings)),
        )

    async def _content(self, attachment: Attachment, name: str, from_tool: bool) -> _Content:
        data = await asyncio.to_thread(file_bytes, attachment.source)
        if await asyncio.to_thread(kind_of, data) == "picture":
            picture = Picture(attachment.source)
            return _Content(picture.mark, (picture,))
        document = await self._documents.read(data, charset(attachment.source))
        self._count_characters(document)
        left_out = [*document.left_out]
        pictures: dict[int, Picture] = {}
        try:
            pictures = await self._scanned_pages(data, document)
        except InvalidRequest:
            if not from_tool or len(document.scans) == len(document.pages):
                raise
            left_out.append(_name_scans(document))
        pages = (
            page + pictures[number].mark if number in pictures else page
            for number, page in enumerate(document.pages, start=1)
        )
        text = await asyncio.to_thread(as_prompt_text, attachment.name, "\n\n".join(pages))
        warning = f"{name} was read without {' and '.join(left_out)}." if left_out else ""
        return _Content(text, tuple(pictures.values()), warning)

    def _count_characters(self, document: Document) -> None:
        """Refuses a file that takes the request's text past the size of a body, since small files can unpack."""
        characters = self._characters + sum(map(len, document.pages))
        if characters > self._settings.max_body:
            raise LimitExceeded(
                f"takes the request's files past {self._settings.max_body} characters, which is the limit (max_body). "
                "Send fewer, or start the server with a higher LLAMASERVE_MAX_BODY."
            )
        self._characters = characters

    async def _scanned_pages(self, pdf: bytes, document: Document) -> dict[int, Picture]:
        """Returns a picture of each scanned page, by its number."""
        if not document.scans:
            return {}
        why = await self._why_no_vision()
        if why:
            fix = "Run it through OCR, or use a model that sees."
            raise InvalidRequest(f"has {_name_scans(document)}, with no text to read. {fix} {why}")
        if self._scans + len(document.scans) > self._settings.max_pictures:
            raise LimitExceeded(
                f"has {_name_scans(document)}, and a request's limit (max_pictures) is {self._settings.max_pictures}. "
                "Attach a part of it, or start the server with a higher LLAMASERVE_MAX_PICTURES."
            )
        self._scans += len(document.scans)
        urls = await self._documents.render(pdf, document.scans)
        return dict(zip(document.scans, map(Picture, urls), strict=True))


def _attachments_in(request: ChatRequest) -> Iterator[tuple[Attachment, bool]]:
    """Yields each file, with whether a tool returned it."""
    for message, from_tool in with_origins(request.messages):
        yield from ((attachment, from_tool) for attachment in message.attachments)


def _with_contents(message: Message, contents: dict[str, _Content]) -> Message:
    if not message.attachments:
        return message
    own = {attachment.mark: contents[attachment.mark] for attachment in message.attachments}
    text = MARK.sub(lambda found: own[found[0]].text if found[0] in own else found[0], message.content)
    pictures = [*message.pictures, *(picture for content in own.values() for picture in content.pictures)]
    pictures.sort(key=lambda picture: text.find(picture.mark))
    return replace(message, content=text, pictures=tuple(pictures), attachments=())


def _name_scans(document: Document) -> str:
    """Returns a phrase such as "2 scanned pages (3, 4)"."""
    count = len(document.scans)
    numbers = ", ".join(map(str, document.scans[:_MOST_NAMED])) + ", ..." * (count > _MOST_NAMED)
    return f"{count} scanned pages ({numbers})" if count > 1 else f"a scanned page ({numbers})"
