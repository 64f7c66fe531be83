"""Extracts a PDF's text with PDFium. Only the child process that `reader.py` starts imports this."""

import sys
from contextlib import suppress

import pypdfium2

from llamaserve.core.errors import InvalidRequest, LimitExceeded

_MOST_MEMORY = 2 * 2**30  # a small file can unpack to any size
_BROKEN_WORD = "\ufffe"  # where PDFium has joined a word that a hyphen broke


def read_pages(data: bytes, most_characters: int) -> list[str]:
    """Returns the text of each page."""
    _limit_memory()
    pages = []
    characters = 0
    try:
        for page in pypdfium2.PdfDocument(data):
            text = page.get_textpage().get_text_range()
            page.close()
            pages.append(text.replace("\r\n", "\n").replace(_BROKEN_WORD, "").strip())
            characters += len(text)
            if characters > most_characters:
                raise LimitExceeded(f"This PDF has more than {most_characters:,} characters. Attach a part of it.")
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise InvalidRequest("This PDF needs a password. Attach a copy that has none.") from None
        raise InvalidRequest("This file is damaged, or is not a PDF. Save it as a PDF again.") from None
    return pages


def _limit_memory() -> None:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
