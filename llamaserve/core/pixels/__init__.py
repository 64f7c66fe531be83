"""Turns a picture's file into upright, opaque RGB. The caller starts each error's message with the picture's name."""

import functools
import importlib
import io
import math
import re
from contextlib import suppress

from PIL import ExifTags, Image, ImageOps

from llamaserve.core.data_urls import file_bytes
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.core.pixels.backgrounds import background_for
from llamaserve.core.pixels.metadata import split_metadata

MOST_PIXELS = 2**23  # a 4K screen. A larger picture is scaled down, since no model reads more.
_LONGEST_SIDE = 2**14
_STRIP_PIXELS = 2**19
_NARROWEST = 64  # the ratio of the sides, past which some projectors round the short one to nothing
_FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "HEIF"
_HEIF = re.compile(rb"(?s)....ftyp(?:he[iv][cxms]|m[is]f1)")
_OTHER_FORMATS = {
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "SVG": rb"(?s)(\xef\xbb\xbf)?\s*(<.*)?<svg",
    "PDF": rb"%PDF",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\0\0\0\x0cjP  ",
    "ICO": rb"\0\0\x01\0",
    "PSD": rb"8BPS",
}


def open_picture(source: str, most_pixels: float = math.inf) -> Image.Image:
    """Returns the decoded file, or the first frame of an animation. Its size is checked before any pixel is read."""
    data = file_bytes(source)
    with suppress(InvalidRequest):
        return _decode(data, most_pixels)
    bare, exif = split_metadata(data)
    image = _decode(bare, most_pixels)
    image.info["exif"] = exif
    return image


def as_rgb(image: Image.Image) -> Image.Image:
    """Returns the picture upright, opaque, and at a size that every projector takes. It may change `image`."""
    size = _scaled_size(image)
    scaled = _convert_to_colour(image) if size == image.size else _scale_in_strips(image, size)
    with suppress(Exception):  # absent or unreadable EXIF asks for no turn, as in a viewer. Its parser has many errors.
        scaled.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]
        ImageOps.exif_transpose(scaled, in_place=True)
    return _pad_if_narrow(_fill_background(scaled) if scaled.mode == "RGBA" else scaled)


def _decode(data: bytes, most_pixels: float) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_known_formats())
    except Image.DecompressionBombError:
        raise _too_large("far more pixels than that", most_pixels) from None
    except Exception:  # each format's reader has errors of its own
        raise InvalidRequest(_why_not_opened(data)) from None
    if image.width * image.height > most_pixels:
        raise _too_large(f"{image.width} x {image.height}", most_pixels)
    try:
        image.draft("RGB", _scaled_size(image))  # JPEG can skip the detail that would be lost
        image.load()
    except Exception as error:
        raise InvalidRequest(f"is damaged or cut short ({error!s:.100}). Send the whole file.") from None
    return image


def _why_not_opened(data: bytes) -> str:
    if _HEIF.match(data) and "HEIF" not in _known_formats():
        fix = "Send it as JPEG, or install pillow-heif with the pip of the server's Python and restart it"
        return f"is a HEIC file, which needs one more library. {fix}."
    for name, signature in _OTHER_FORMATS.items():
        if re.match(signature, data[:1024]):
            return f"is not a PNG, JPEG, WebP, GIF, BMP, AVIF or HEIC file, but {name}. Convert it to one of those."
    return "is damaged, or is not a PNG, JPEG, WebP, GIF, BMP, AVIF or HEIC file. Send one of those."


@functools.cache
def _known_formats() -> list[str]:
    with suppress(ImportError):  # its wheels are under the GPL, so whoever ships a bundle may leave it out
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _too_large(size: str, most_pixels: float) -> LimitExceeded:
    return LimitExceeded(
        f"is too large: the limit (max_picture_pixels) is {most_pixels} pixels, and it has {size}. "
        "Scale it down, or start the server with a higher LLAMASERVE_MAX_PICTURE_PIXELS."
    )


def _scaled_size(image: Image.Image) -> tuple[int, int]:
    scale = min(1, math.sqrt(MOST_PIXELS / (image.width * image.height)), _LONGEST_SIDE / max(image.size))
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))


def _scale_in_strips(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Scales a picture a strip at a time, since converting and scaling each copy all that they are given."""
    width, height = size
    ratio = image.height / height
    margin = math.ceil(2 * ratio) + 1
    scaled = Image.new(_convert_to_colour(image.crop((0, 0, 1, 1))).mode, size)
    rows = math.ceil(_STRIP_PIXELS / (image.width * ratio))
    for row in range(0, height, rows):
        count = min(rows, height - row)
        top, bottom = row * ratio, min((row + count) * ratio, image.height)
        start, end = max(0, int(top) - margin), min(image.height, int(bottom) + margin)  # the filter reads past a strip
        strip = _convert_to_colour(image.crop((0, start, image.width, end)))
        scaled.paste(strip.resize((width, count), box=(0, top - start, image.width, bottom - start)), (0, row))
    return scaled


def _convert_to_colour(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = _convert_to_8_bits(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    deep = image.convert("I")
    grey = deep.point(lambda value: value / 257).convert("L")
    clear = grey.info.pop("transparency", None)
    if clear is not None:
        grey.putalpha(deep.point([0 if value == clear else 255 for value in range(2**16)], "L"))
    return grey


def _fill_background(image: Image.Image) -> Image.Image:
    background = Image.new("RGB", image.size, background_for(image))
    background.paste(image, mask=image)
    return background


def _pad_if_narrow(image: Image.Image) -> Image.Image:
    least = math.ceil(max(image.size) / _NARROWEST)
    if min(image.size) >= least:
        return image
    return ImageOps.expand(image, (0, 0, max(0, least - image.width), max(0, least - image.height)), "white")
