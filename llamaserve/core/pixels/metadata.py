"""Takes the metadata out of a PNG, JPEG or AVIF file.

Pillow refuses a whole file for a comment, profile or thumbnail that is very long or malformed. Viewers skip those.
"""

import io
import re
import struct

_PNG = b"\x89PNG\r\n\x1a\n"
_JPEG = b"\xff\xd8"
_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"
_APP0, _APP1, _APP14, _APP15, _COMMENT, _START_OF_SCAN = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE, 0xDA
_COLOUR_SEGMENTS = (_APP0, b"JFIF\0"), (_APP14, b"Adobe")  # these tell the decoder the colour space
_COLOUR_SEGMENT_BYTES = 12  # the least that a whole one has
_EXIF_ITEM = re.compile(rb"(?s)(infe.{8,10})Exif")  # in AVIF's list of items, whose unknown types are skipped


def split_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Returns the file with only what its pixels need, and its EXIF data. Other formats come back unchanged."""
    if data.startswith(_PNG):
        return _split_png(data)
    if data.startswith(_JPEG):
        return _split_jpeg(data)
    if data[4:8] == b"ftyp":  # its orientation is kept outside EXIF
        return _EXIF_ITEM.sub(rb"\1skip", data, count=1), b""
    return data, b""


def _split_png(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, start = io.BytesIO(), b"", len(_PNG)
    kept.write(_PNG)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length + 4  # the header, the content and a checksum
        if kind in _PIXEL_CHUNKS:
            kept.write(data[start:end])
        elif kind == b"eXIf":
            exif = data[start + 8 : end - 4]
        start = end
    return kept.getvalue(), exif


def _split_jpeg(data: bytes) -> tuple[bytes, bytes]:
    kept, exif, start = io.BytesIO(), b"", len(_JPEG)
    kept.write(_JPEG)
    while start + 4 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, start)
        if lead != 0xFF or marker == 0xFF:  # padding between segments
            start += 1
            continue
        if marker == _START_OF_SCAN:
            break
        end = start + 2 + length
        content = data[start + 4 : end]
        is_metadata = _APP0 <= marker <= _APP15 or marker == _COMMENT
        names_colours = (marker, content[:5]) in _COLOUR_SEGMENTS and len(content) >= _COLOUR_SEGMENT_BYTES
        if names_colours or not is_metadata:
            kept.write(data[start:end])
        elif marker == _APP1 and content.startswith(b"Exif\0\0") and not exif:
            exif = content
        start = end
    kept.write(data[start:])
    return kept.getvalue(), exif
