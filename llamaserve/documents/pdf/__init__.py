"""Reads a PDF with PDFium: each page's text, tables, form answers and notes, and which pages are scans."""

import base64
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import pypdfium2
from pypdfium2 import raw

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.document import Document, counted, labelled, within_limit
from llamaserve.documents.kinds import NEEDS_PASSWORD
from llamaserve.documents.pdf.annotations import read_annotations
from llamaserve.documents.pdf.graphics import is_blank, read_graphics
from llamaserve.documents.pdf.layout import lay_out, with_answers
from llamaserve.documents.pdf.words import UNREADABLE, Box, Word, read_words

# These were chosen by hand.
_MARGIN = 0.1  # of a page's height. A scanner's stamp or a page number stands there.
_LEAST_PICTURE = 0.02  # of a page's area. A smaller one is a logo or an icon.
_LEAST_SCAN = 0.5  # of the area of a page that has text in its margins
_PICTURE_SIDE = 1754  # pixels, which is 150 dpi on A4


def read_pdf(data: bytes) -> Document:
    pdf = _open(data)
    scans: list[int] = []
    left_out = Counter({"attached file": pdf.count_attachments()})

    def pages() -> Iterator[str]:
        for number in range(1, len(pdf) + 1):
            with closing(pdf[number - 1]) as page:
                text, is_scan = _read_page(page, left_out)
            if is_scan:
                scans.append(number)
            yield f"[Page {number} of {len(pdf)}]\n{text}".rstrip()

    texts = tuple(within_limit(pages()))
    if not any("\n" in text for text in texts):
        raise InvalidRequest("is empty: its pages are blank.")
    return Document(texts, tuple(scans), counted(left_out))


def render_pages(data: bytes, numbers: tuple[int, ...]) -> tuple[str, ...]:
    """Returns each of the numbered pages as a JPEG, in a data URL."""
    pdf = _open(data)
    pictures = []
    for number in numbers:
        if not 1 <= number <= len(pdf):
            raise InvalidRequest(f"has no page {number}.")
        file = io.BytesIO()
        with closing(pdf[number - 1]) as page:
            page.render(_PICTURE_SIDE / max(page.get_size())).to_pil().convert("RGB").save(file, "jpeg", quality=80)
        pictures.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
    return tuple(pictures)


def _open(data: bytes) -> pypdfium2.PdfDocument:
    try:
        pdf = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InvalidRequest(NEEDS_PASSWORD) from None
        raise
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages say only that the viewer can't show it
        raise InvalidRequest("is an XFA form, which can't be read. Print it to a new PDF from Adobe Reader.")
    pdf.init_forms()
    return pdf


def _read_page(page: pypdfium2.PdfPage, left_out: Counter[str]) -> tuple[str, bool]:
    """Returns the page's text, and whether it is a scan. It counts in `left_out` what the text can't hold."""
    words, turn = read_words(page)
    left_out["unreadable character"] += sum(word.text.count(UNREADABLE) for word in words)
    answers, notes = read_annotations(page, words, turn, left_out)
    rules, pictures = read_graphics(page, turn)
    area = Box.of(page.get_bbox(), turn)
    large = [picture for picture in pictures if picture.area >= _LEAST_PICTURE * area.area]
    is_only_drawn = not _has_body_text(words, area) and not is_blank(page, _MARGIN if words else 0)
    is_scan = is_only_drawn and (not words or sum(picture.area for picture in pictures) >= _LEAST_SCAN * area.area)
    if is_scan:
        notes.append(labelled("Scanned page"))
    elif large or is_only_drawn:
        left_out["picture"] += len(large) or 1
        notes.append(labelled("Picture"))
    return "\n".join([*lay_out(with_answers(words, answers), rules), *notes]), is_scan


def _has_body_text(words: list[Word], page: Box) -> bool:
    margin = _MARGIN * page.height
    return any(page.top + margin < word.box.middle < page.bottom - margin for word in words)
