"""Reads the files that a browser can't: a PDF's text, and a picture in any format. The server keeps neither."""

import asyncio
import base64
import io
import math
from concurrent.futures import ThreadPoolExecutor

from pydantic import Base64Bytes, Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest, WorkerDied
from llamaserve.registry.child import run_in_child
from llamaserve.service.service import Service

_MOST_CHARACTERS = 2_000_000
_PDF_SECONDS = 60
_MOST_PIXELS = 2**22  # every turn sends the chat's pictures again, within one body's limit
_LARGEST_PNG = 2**20
_READER = ThreadPoolExecutor(1)  # so that one file is unpacked at a time


class PdfFile(Body):
    data: Base64Bytes = Field(description="The file in base64.")


class PictureFile(Body):
    data: str = Field(description="The file in base64, or a data URL.")


async def pdf(service: Service, file: PdfFile) -> Result:
    """Read a PDF's text for the chat page."""
    pages = await asyncio.wrap_future(_READER.submit(_pages, file.data))
    if not any(pages):
        raise InvalidRequest(
            "This PDF has no text, so it is probably a scan. "
            "Run it through OCR, or attach its pages as pictures for a model that sees."
        )
    return {"text": "\n\n".join(filter(None, pages)), "pages": len(pages), "pages_without_text": pages.count("")}


async def picture(service: Service, file: PictureFile) -> Result:
    """Turn a picture into an upright PNG or JPEG of a size that the chat page can keep."""
    return await asyncio.wrap_future(_READER.submit(_converted, file.data, service.settings.max_picture_pixels))


def _pages(data: bytes) -> list[str]:
    try:
        return list(run_in_child("llamaserve.documents.pdf:read_pages", data, _MOST_CHARACTERS, timeout=_PDF_SECONDS))
    except WorkerDied:
        raise InvalidRequest(
            "This PDF is damaged, or takes too much time or memory to read. Attach a part of it, or its text."
        ) from None


def _converted(source: str, most_pixels: int) -> Json:
    from llamaserve.core.pixels import as_rgb, open_picture  # Pillow is imported for the first picture

    try:
        opened = open_picture(source, most_pixels)
        is_photo, image = opened.format in ("JPEG", "MPO", "HEIF"), as_rgb(opened)
    except InvalidRequest as error:
        raise type(error)(f"This picture {error.message}") from None
    scale = math.sqrt(_MOST_PIXELS / (image.width * image.height))
    image.thumbnail((image.width * scale, image.height * scale))
    for kind in ("jpeg",) if is_photo else ("png", "jpeg"):
        image.save(file := io.BytesIO(), kind, quality=90)
        if file.tell() <= _LARGEST_PNG:
            break
    return {"url": f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"}
