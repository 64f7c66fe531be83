"""Reads a text file with one strict decode. An encoding is never guessed, since a wrong guess garbles names."""

import codecs
import json

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.document import Document, within_limit

_NOT_FOR_FILES = "idna", "punycode", "utf-7", "unicode-escape", "raw-unicode-escape", "undefined"
_BINARY = "is a binary file, or text with NUL bytes in it. Attach text, a PDF, a .docx or an .xlsx file."


class WrongEncoding(InvalidRequest):
    code = "wrong_encoding"  # on which the chat page lets the user pick one


def read_text(data: bytes, encoding: str | None = None) -> Document:
    """Returns the file's text, with every line ending as a newline."""
    chosen = choose_encoding(data, encoding)
    try:
        text = data.decode(chosen)
    except UnicodeDecodeError as error:
        is_binary = b"\0" in data and chosen != "utf-16"
        raise InvalidRequest(_BINARY) if is_binary else _wrong_encoding(error, chosen) from None
    if "\0" in text:
        raise InvalidRequest(_BINARY)
    if not text.strip():
        raise InvalidRequest("is empty.")
    return Document(tuple(within_limit([text.replace("\r\n", "\n").replace("\r", "\n")])))


def choose_encoding(start: bytes, named: str | None) -> str:
    """Returns the Unicode encoding that a file's first bytes show, or else the named one, or else UTF-8."""
    marked = json.detect_encoding(start)
    if marked != "utf-8" or not named:
        return marked
    if not is_encoding(named):
        raise InvalidRequest(f"is said to be in {named!r:.40}, which is no encoding. Use a name such as windows-1252.")
    return codecs.lookup(named).name


def is_encoding(name: str) -> bool:
    try:
        return codecs.lookup(name).name not in _NOT_FOR_FILES and "".encode(name) is not None
    except (LookupError, ValueError):  # `encode` raises for a codec that is not for text, such as zlib
        return False


def _wrong_encoding(error: UnicodeDecodeError, encoding: str) -> WrongEncoding:
    line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
    expected = "Unicode" if encoding.startswith("utf") else encoding
    return WrongEncoding(
        f"is not {expected} text: line {line} has the byte 0x{error.object[error.start]:02X}. "
        'Save it as UTF-8, which Excel calls "CSV UTF-8". Or name its encoding, as with `--encoding windows-1252` '
        "in the terminal, or `;charset=windows-1252` in a data URL."
    )
