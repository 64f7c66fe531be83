"""Finds what a page draws beside its text: the rules of tables, and pictures."""

from collections.abc import Iterator
from ctypes import c_float, c_int
from functools import reduce
from itertools import islice

import pypdfium2
from pypdfium2 import raw

from llamaserve.documents.pdf.words import Box

# These were chosen by hand.
THICKEST_RULE = 3  # points
_MOST_RULES = 4000  # more are a drawing's
_MOST_SEGMENTS = 1000  # of a path that may be a table's
_THUMBNAIL_SIDE = 200  # pixels
_FAINTEST_INK = 16  # of 255


def read_graphics(page: pypdfium2.PdfPage, turn: int) -> tuple[list[Box], list[Box]]:
    """Returns the places of the page's horizontal and vertical lines, and those of its pictures."""
    rules: list[Box] = []
    pictures = []
    for each in page.get_objects([raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_IMAGE]):
        if each.type == raw.FPDF_PAGEOBJ_IMAGE:
            pictures.append(Box.of(_matrix_on_page(each).on_rect(0, 0, 1, 1), turn))
        elif len(rules) <= _MOST_RULES:
            rules += filter(_is_rule, islice(_strokes(each, turn), _MOST_SEGMENTS))
    return rules if len(rules) <= _MOST_RULES else [], pictures


def is_blank(page: pypdfium2.PdfPage, margin: float) -> bool:
    """Returns whether the page has one colour, but for a share of its height at the top and the bottom."""
    image = page.render(_THUMBNAIL_SIDE / max(page.get_size()), grayscale=True, draw_annots=False).to_pil()
    edge = round(1.2 * margin * image.height) + 1  # text that is centred in the margin reaches past it
    body = image.convert("L").crop((1, edge, max(image.width - 1, 2), max(image.height - edge, edge + 1)))
    darkest, lightest = body.getextrema()
    return bool(lightest - darkest < _FAINTEST_INK)


def _is_rule(box: Box) -> bool:
    thickness, length = sorted((box.width, box.height))
    return thickness <= THICKEST_RULE < length


def _strokes(path: pypdfium2.PdfObject, turn: int) -> Iterator[Box]:
    """Yields the box of each straight line of a path that is stroked, or of each shape of one that is only filled."""
    fill_mode, is_stroked = c_int(), c_int()
    raw.FPDFPath_GetDrawMode(path.raw, fill_mode, is_stroked)
    for lines in _shapes(path, turn):
        yield from lines if is_stroked.value else [reduce(Box.union, lines)]


def _shapes(path: pypdfium2.PdfObject, turn: int) -> Iterator[list[Box]]:
    """Yields the straight lines of each connected part of a path."""
    matrix, x, y = _matrix_on_page(path), c_float(), c_float()
    lines: list[Box] = []
    previous = 0.0, 0.0
    for index in range(min(raw.FPDFPath_CountSegments(path.raw), _MOST_SEGMENTS)):
        segment = raw.FPDFPath_GetPathSegment(path.raw, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        point, kind = matrix.on_point(x.value, y.value), raw.FPDFPathSegment_GetType(segment)
        if kind == raw.FPDF_SEGMENT_LINETO:
            lines.append(Box.of((*previous, *point), turn))
        elif kind == raw.FPDF_SEGMENT_MOVETO and lines:
            yield lines
            lines = []
        previous = point
    if lines:
        yield lines


def _matrix_on_page(each: pypdfium2.PdfObject) -> pypdfium2.PdfMatrix:
    matrix = each.get_matrix()
    return matrix.multiply(_matrix_on_page(each.container)) if each.container else matrix
