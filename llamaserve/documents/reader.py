"""Reads a document's text in a child process, since the parser is native code and the file may be anyone's."""

from dataclasses import dataclass

from llamaserve.core.errors import InvalidRequest, WorkerDied
from llamaserve.registry.child import run_in_child

# Both were chosen by hand.
_MOST_CHARACTERS = 2_000_000
_MOST_SECONDS = 60


@dataclass(frozen=True)
class Document:
    text: str
    pages: int
    pages_without_text: int


def read_pdf(data: bytes) -> Document:
    """Returns a PDF's text, and refuses one that has none. It blocks until the child is done."""
    try:
        pages = run_in_child("llamaserve.documents.pdf:read_pages", data, _MOST_CHARACTERS, timeout=_MOST_SECONDS)
    except WorkerDied:
        raise InvalidRequest(
            "This PDF is damaged, or takes too much time or memory to read. Attach a part of it, or its text."
        ) from None
    if not any(pages):
        raise InvalidRequest(
            "This PDF has no text, so it is probably a scan. "
            "Run it through OCR, or attach its pages as pictures for a model that sees."
        )
    return Document("\n\n".join(filter(None, pages)), len(pages), pages.count(""))
