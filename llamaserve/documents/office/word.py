"""Reads a Word file as Markdown, with its headers, footers, notes, comments, tracked changes and text boxes.

It walks the XML itself, and goes into every element that it does not know, so that no wrapper can hide text.
python-docx skips footnotes, text boxes and tracked insertions, and mammoth skips headers and the numbers of clauses.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.document import Document, checkbox, comment, counted, labelled, table_row, within_limit
from llamaserve.documents.office.drawings import read_drawing
from llamaserve.documents.office.equations import read_equation
from llamaserve.documents.office.numbering import Numbering
from llamaserve.documents.office.package import Part, is_on, value

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOT_TEXT = "pPr", "rPr", "sdtPr", "sdtEndPr", "Fallback", "moveFrom"  # the last two repeat text that is elsewhere
_CHANGES = {"ins": "Inserted", "del": "Deleted"}
_NOTE_PREFIXES = {"footnote": "", "endnote": "e"}
_WINGDINGS = {"F0FC": "✓", "F0FB": "✗", "F0FE": "☑", "F0FD": "☒", "F078": "☒", "F0A8": "☐", "F06F": "☐", "F0E0": "→"}
_LINK_FIELD = re.compile(r'\s*HYPERLINK\s+"([^"]+)"')
_PICTURE = re.compile(r"\[Picture(: [^\]]*)?\]")
_DEEPEST_STYLE = 20  # styles that are based on each other may form a ring


def read_word(main: Part) -> Document:
    text = "\n".join(within_limit(_WordFile(main).blocks())).strip()
    if not _PICTURE.sub("", text).strip():
        raise InvalidRequest("has only pictures. Save it as PDF, for a model that sees." if text else "is empty.")
    return Document((re.sub(r"\n{3,}", "\n\n", text),), left_out=counted(main.package.left_out))


class _WordFile:
    def __init__(self, main: Part) -> None:
        self._main = main
        self._numbering = Numbering(main)
        self._styles = {each.get("styleId"): each for part in main.related("styles") for each in part.root}
        self._comments = {each.get("id"): (each, part) for part in main.related("comments") for each in part.root}
        self._notes: dict[str, list[str]] = {kind: [] for kind in _NOTE_PREFIXES}  # ids, in the order of their marks

    def blocks(self) -> Iterator[str]:
        yield from self._margins("header")
        yield from self._blocks(self._main.root, self._main)
        yield ""
        for kind, prefix in _NOTE_PREFIXES.items():
            notes = {each.get("id"): (each, part) for part in self._main.related(f"{kind}s") for each in part.root}
            for number, id in enumerate([*self._notes[kind]], start=1):
                yield f"[^{prefix}{number}]: {self._text(*notes[id])}"
        yield from map(self._comment, [*self._comments])  # those that the text does not refer to
        yield from self._margins("footer")

    def _margins(self, kind: str) -> Iterator[str]:
        """Yields each distinct header or footer once."""
        texts = dict.fromkeys(self._text(part.root, part) for part in self._main.related(kind))
        return (labelled(kind.title(), text) for text in texts if text)

    def _text(self, parent: Element, part: Part) -> str:
        return "\n".join(self._blocks(parent, part)).strip()

    def _blocks(self, parent: Element, part: Part) -> Iterator[str]:
        """Yields the paragraphs and the rows of tables."""
        for child in parent:
            if child.tag == "p":
                yield self._paragraph(child, part)
            elif child.tag == "tbl":
                yield from ("", *self._blocks(child, part), "")
            elif child.tag == "tr":
                yield table_row(self._cells(child, part))
            elif child.tag == "altChunk":
                raise InvalidRequest("holds text that Word has yet to convert. Open it in Word, and save it again.")
            elif child.tag not in _NOT_TEXT:
                yield from self._blocks(child, part)

    def _cells(self, row: Element, part: Part) -> Iterator[str]:
        """Yields a text for each column. That of merged cells is in the first."""
        yield from [""] * int(value(row, "trPr/gridBefore") or 0)
        for child in row:
            if child.tag == "tc":
                yield self._text(child, part)
                yield from [""] * (int(value(child, "tcPr/gridSpan") or 1) - 1)
            else:
                yield from self._cells(child, part)

    def _paragraph(self, paragraph: Element, part: Part) -> str:
        level = int(self._property(paragraph, "numPr/ilvl") or 0)
        is_removed = any(paragraph.find(f"pPr/rPr/{change}") is not None for change in ("del", "moveFrom"))
        label = "" if is_removed else self._numbering.next_label(self._property(paragraph, "numPr/numId"), level)
        text = self._inline(paragraph, part)
        depth = int(self._property(paragraph, "outlineLvl") or 9) + 1  # 9 is the level of body text
        return f"\n{'#' * depth} {label.lstrip()}{text}" if depth <= 9 and text else label + text

    def _property(self, paragraph: Element, path: str) -> str | None:
        """Returns a property of a paragraph, or else of its style or those on which that is based."""
        holder, style = paragraph, value(paragraph, "pPr/pStyle")
        for _ in range(_DEEPEST_STYLE):
            found = value(holder, f"pPr/{path}")
            if found is not None or not style or style not in self._styles:
                break
            holder = self._styles[style]
            style = value(holder, "basedOn")
        return found

    def _inline(self, parent: Element, part: Part) -> str:
        """Returns the text of a paragraph, or of a part of one. Runs with the same formatting are marked as one."""
        texts = []
        for form, children in groupby(parent, _run_form):
            text = "".join(self._element(child, part) for child in children)
            texts.append(form.format(text) if text.strip() and not text.startswith("[^") else text)
        return "".join(texts)

    def _element(self, element: Element, part: Part) -> str:
        match element.tag:
            case "t" | "delText":
                return element.text or ""
            case tag if tag in _CHARACTERS or tag in _NOT_TEXT:
                return _CHARACTERS.get(tag, "")
            case "ins" | "del":
                text = self._inline(element, part)
                return text and f"[{_CHANGES[element.tag]}: {text}]"
            case "hyperlink":
                text, address = self._inline(element, part), part.target(element.get("id"))
                return f"[{text}]({address})" if address and address != text else text
            case "footnoteReference" | "endnoteReference":
                kind = element.tag.removesuffix("Reference")
                self._notes[kind].append(element.attrib["id"])
                return f"[^{_NOTE_PREFIXES[kind]}{len(self._notes[kind])}]"
            case "commentReference":
                return self._comment(element.get("id"))
            case "drawing" | "pict" | "object":
                return "".join(read_drawing(element, part, lambda box: self._text(box, part)))
            case "oMath":
                return f"${read_equation(element)}$"
        return _special_text(element) or self._inline(element, part)

    def _comment(self, id: str | None) -> str:
        if id not in self._comments:
            return ""
        element, part = self._comments.pop(id)
        return comment(element.get("author"), self._text(element, part))


def _run_form(run: Element) -> str:
    """Returns a format string for a run whose formatting changes what it means."""
    properties = run.find("rPr")
    if is_on(properties, "vanish"):
        return "[Hidden: {}]"
    if is_on(properties, "strike") or is_on(properties, "dstrike"):
        return "~~{}~~"
    return "^{}" if value(properties, "vertAlign") == "superscript" else "{}"


def _special_text(element: Element) -> str:
    """Returns the text of a symbol, a link's field or a form's control, which attributes hold."""
    match element.tag:
        case "sym":
            code = element.get("char", "").upper()
            is_known = element.get("font") == "Wingdings" and code in _WINGDINGS
            return _WINGDINGS[code] if is_known else labelled(f"{element.get('font')} symbol {code[-2:]}")
        case "instrText":
            link = _LINK_FIELD.match(element.text or "")
            return labelled("Link", link[1]) if link else ""
        case "checkBox":
            return labelled(checkbox(is_on(element, "default" if element.find("checked") is None else "checked")))
        case "ddList":
            entries = [entry.get("val", "") for entry in element.iterfind("listEntry")]
            return "".join(entries[int(value(element, "result") or 0) :][:1])
    return ""
