"""Reads the files that a browser can't: a PDF's text, and a picture in any format. The server keeps neither."""

import asyncio
import base64
import io
import math
from dataclasses import asdict

from pydantic import Base64Bytes, Field

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.reader import read_pdf
from llamaserve.service.service import Service

_MOST_PIXELS = 2**22  # every turn sends the chat's pictures again, within one body's limit
_LARGEST_PNG = 2**20  # bytes; a larger one is made a JPEG


class PdfFile(Body):
    data: Base64Bytes = Field(description="The file in base64.")


class PictureFile(Body):
    data: str = Field(description="The file in base64, or a data URL.")


async def pdf(service: Service, file: PdfFile) -> Result:
    """Read a PDF's text for the chat page."""
    return asdict(await service.models.children.run("document", lambda: read_pdf(file.data)))


async def picture(service: Service, file: PictureFile) -> Result:
    """Turn a picture into an upright PNG or JPEG of a size that the chat page can keep."""
    work = service.pictures.thread.submit(_convert_picture, file.data, service.settings.max_picture_pixels)
    return await asyncio.wrap_future(work)


def _convert_picture(source: str, most_pixels: int) -> Json:
    from llamaserve.core.pixels import as_rgb, open_picture  # Pillow is imported for the first picture

    try:
        opened = open_picture(source, most_pixels)
        is_photo = opened.format in ("JPEG", "MPO", "HEIF")
        image = as_rgb(opened)
    except InvalidRequest as error:
        raise type(error)(f"This picture {error.message}") from None
    scale = math.sqrt(_MOST_PIXELS / (image.width * image.height))
    image.thumbnail((image.width * scale, image.height * scale))
    for kind in ("jpeg",) if is_photo else ("png", "jpeg"):
        file = io.BytesIO()
        image.save(file, kind, quality=90)
        if file.tell() <= _LARGEST_PNG:
            break
    return {"url": f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"}
