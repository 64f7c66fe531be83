"""Reads what lies on top of a page: a form's answers, notes and links. None of it is in the page's text."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2
from pypdfium2 import raw

from llamaserve.documents.document import checkbox, comment, labelled
from llamaserve.documents.pdf.words import Box, Word

Handle = Any  # a pointer of PDFium's

_MARKS_ON_TEXT = {
    raw.FPDF_ANNOT_HIGHLIGHT: "Highlighted",
    raw.FPDF_ANNOT_UNDERLINE: "Underlined",
    raw.FPDF_ANNOT_SQUIGGLY: "Underlined",
    raw.FPDF_ANNOT_STRIKEOUT: "Struck out",
}
_DRAWN = {raw.FPDF_ANNOT_INK: "Handwriting", raw.FPDF_ANNOT_STAMP: "Stamp", raw.FPDF_ANNOT_FILEATTACHMENT: "File"}
_LINE_HEIGHT = 12  # points. An answer is placed at its field's first line.


def read_annotations(
    page: pypdfium2.PdfPage, words: list[Word], turn: int, left_out: Counter[str]
) -> tuple[list[Word], list[str]]:
    """Returns the form's answers, each at its place, and the notes. It counts in `left_out` those without text."""
    answers, notes = [], []
    for annotation in _annotations(page):
        kind, box = raw.FPDFAnnot_GetSubtype(annotation), _box(annotation, turn)
        if kind == raw.FPDF_ANNOT_WIDGET:
            if answer := _answer(page.formenv, annotation):
                answers.append(Word(answer, box._replace(bottom=min(box.bottom, box.top + 2 * _LINE_HEIGHT))))
        elif kind == raw.FPDF_ANNOT_LINK:
            address = _address(page.pdf, annotation)
            if address and address not in (shown := _words_in([box], words)):
                notes.append(labelled(f'Link on "{shown}"' if shown else "Link", address))
        elif kind != raw.FPDF_ANNOT_POPUP:  # which repeats its parent's text
            notes += _note(annotation, kind, words, turn)
            left_out["attached file"] += kind == raw.FPDF_ANNOT_FILEATTACHMENT
            left_out["drawn mark"] += kind in (raw.FPDF_ANNOT_INK, raw.FPDF_ANNOT_STAMP)
    return answers, notes


def _annotations(page: pypdfium2.PdfPage) -> Iterator[Handle]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if annotation:
            yield annotation
            raw.FPDFPage_CloseAnnot(annotation)


def _answer(form: Handle, widget: Handle) -> str:
    """Returns a field's name and its answer, or nothing for a button."""
    if not form:  # the file does not list its fields, as after its pages were merged into another
        value = _entry(widget, "V")
        return value and labelled(_entry(widget, "TU") or _entry(widget, "T") or "Field", value)
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget) or "Field"
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if kind == raw.FPDF_FORMFIELD_PUSHBUTTON:
        return ""
    if kind == raw.FPDF_FORMFIELD_SIGNATURE:
        value = "signed" if raw.FPDFAnnot_HasKey(widget, b"V") else ""
    elif kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        if raw.FPDFAnnot_GetFormControlCount(form, widget) > 1:  # it is one of several options
            name += f", {_string(raw.FPDFAnnot_GetFormFieldExportValue, form, widget)}"
        value = checkbox(bool(raw.FPDFAnnot_IsChecked(form, widget)))
    elif kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
        value = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen) or value
    return labelled(name, value.strip() or "not filled in")


def _note(annotation: Handle, kind: int, words: list[Word], turn: int) -> list[str]:
    """Returns a line for the annotation, or none for a shape that says nothing."""
    text, author = _entry(annotation, "Contents"), _entry(annotation, "T")
    if kind in _MARKS_ON_TEXT:
        marked = _words_in(_marked_boxes(annotation, turn), words)
        return [comment(author, text, f'{_MARKS_ON_TEXT[kind]} "{marked}"')]
    if kind in _DRAWN:
        return [comment(author, text or _entry(annotation, "Name"), _DRAWN[kind])]
    return [comment(author, text, "Note")] if text.strip() else []


def _address(pdf: pypdfium2.PdfDocument, annotation: Handle) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
    buffer = ctypes.create_string_buffer(raw.FPDFAction_GetURIPath(pdf, action, None, 0) + 1)
    raw.FPDFAction_GetURIPath(pdf, action, buffer, len(buffer))
    return buffer.value.decode(errors="backslashreplace")


def _words_in(boxes: list[Box], words: list[Word]) -> str:
    return " ".join(word.text for word in words if any(box.holds_centre_of(word.box) for box in boxes))


def _box(annotation: Handle, turn: int) -> Box:
    rectangle = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    return Box.of((rectangle.left, rectangle.bottom, rectangle.right, rectangle.top), turn)


def _marked_boxes(annotation: Handle, turn: int) -> list[Box]:
    """Returns a box for each line that a highlight covers."""
    boxes, quad = [], raw.FS_QUADPOINTSF()
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
        boxes.append(Box.of((min(xs), min(ys), max(xs), max(ys)), turn))
    return boxes or [_box(annotation, turn)]


def _entry(annotation: Handle, key: str) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key.encode())


def _string(getter: Callable[..., int], *arguments: object) -> str:
    """Calls a function of PDFium's that fills a buffer with UTF-16, and returns the text."""
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return "\n".join(buffer.raw[:-2].decode("utf-16-le", "replace").splitlines())
