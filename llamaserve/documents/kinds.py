"""Tells a file's kind from its bytes, since names and media types are often wrong."""

import re
from typing import Literal

from llamaserve.core.errors import InvalidRequest

Kind = Literal["text", "picture", "pdf", "zip"]  # Word and Excel files are zip archives

NEEDS_PASSWORD = "needs a password. Attach a copy that has none."

_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
_PICTURE = re.compile(
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftyp(he[iv]|m[is]f1|avi[fs])"
)
_RTF = re.compile(rb"(\xef\xbb\xbf)?\s*\{\\rtf")
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # holds Office's formats before 2007, and later files that have a password
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")


def kind_of(data: bytes) -> Kind:
    """Returns the file's kind. It refuses a known one that can't be read, and says how to save it."""
    start = data[:1024]
    # A PDF may have other bytes before its header, and a text may mention that header.
    if _PDF.match(start) or (b"%PDF-" in start and re.search(rb"startxref\s+\d+\s+%%EOF", data[-1024:])):
        return "pdf"
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if _PICTURE.match(start):
        return "picture"
    if _RTF.match(start):
        raise InvalidRequest("is an RTF file, which can't be read. Save it as .docx or PDF.")
    if start.startswith(_COMPOUND_FILE):
        if _ENCRYPTED_STREAM in data:
            raise InvalidRequest(NEEDS_PASSWORD)
        raise InvalidRequest(
            "is in an older Office format, such as .doc, .xls or .ppt, which can't be read. "
            "Save it as .docx, .xlsx or PDF."
        )
    return "text"
