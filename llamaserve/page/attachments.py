"""Reads the files that a browser can't: a document's text, its scanned pages, and a picture in any format."""

import asyncio
import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.http.route import Result
from llamaserve.core.data_urls import file_bytes
from llamaserve.core.errors import InvalidRequest
from llamaserve.service.service import Service

_MOST_PIXELS = 2**22  # every turn sends the chat's pictures again, within one body's limit
_LARGEST_PNG = 2**20  # bytes; a larger one is made a JPEG


class File(Body):
    data: str = Field(description="The file in base64, or a data URL.")


class DocumentFile(File):
    encoding: str | None = Field(None, description="That of a text file which is not Unicode.")


class PictureFile(File):
    most_pixels: int = Field(_MOST_PIXELS, ge=2**16, le=_MOST_PIXELS, description="A larger one is scaled down.")


class PdfPages(File):
    pages: Items[int] = Field(max_length=100, description="Their numbers, from 1.")


async def document(service: Service, file: DocumentFile) -> Result:
    """Read a document's text for the chat page."""
    with _named("It"):
        read = await service.documents.read(await asyncio.to_thread(file_bytes, file.data), file.encoding)
    return {"text": read.text, "scans": read.scans, "left_out": read.left_out}


async def scans(service: Service, file: PdfPages) -> Result:
    """Turn pages of a PDF into pictures for the chat page."""
    with _named("It"):
        return {"urls": await service.documents.render(await asyncio.to_thread(file_bytes, file.data), (*file.pages,))}


async def picture(service: Service, file: PictureFile) -> Result:
    """Turn a picture into an upright PNG or JPEG of a size that the chat page can keep."""
    work = service.pictures.thread.submit(_convert_picture, file, service.settings.max_picture_pixels)
    return await asyncio.wrap_future(work)


def _convert_picture(picture: PictureFile, limit: int) -> Json:
    from llamaserve.core.pixels import as_rgb, open_picture  # Pillow is imported for the first picture

    with _named("This picture"):
        opened = open_picture(picture.data, limit)
        is_photo = opened.format in ("JPEG", "MPO", "HEIF")
        image = as_rgb(opened)
    scale = math.sqrt(picture.most_pixels / (image.width * image.height))
    image.thumbnail((image.width * scale, image.height * scale))
    for kind in ("jpeg",) if is_photo else ("png", "jpeg"):
        file = io.BytesIO()
        image.save(file, kind, quality=90)
        if file.tell() <= _LARGEST_PNG:
            break
    return {"url": f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"}


@contextmanager
def _named(subject: str) -> Iterator[None]:
    """Starts the message of a refusal within the block with its subject."""
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"{subject} {error.message}") from None
