"""Reads an Excel workbook as a table for each sheet, with its comments, links, text boxes and charts.

openpyxl reads the cells, since it gives their number formats and formulas. In its streaming mode it reads nothing
else, so the rest comes from the sheet's own XML.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import time
from functools import cached_property
from typing import Any

import openpyxl
from openpyxl.utils import coordinate_to_tuple, get_column_letter

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.document import Document, comment, counted, labelled, table_row, within_limit
from llamaserve.documents.office.cells import cell_text
from llamaserve.documents.office.drawings import paragraphs, read_drawing, run_text
from llamaserve.documents.office.package import Part

Place = tuple[int, int]  # a cell's row and column, from 1

_HEADER_CODES = re.compile(r'&(?:"[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|[A-Z])')  # fonts, alignment and page numbers
_MARGINS = {f"{pages}{kind}": kind for pages in ("odd", "even", "first") for kind in ("Header", "Footer")}


def read_workbook(main: Part) -> Document:
    if main.root.get("conformance") == "strict":
        raise InvalidRequest('is a Strict Open XML workbook, which can\'t be read. Save it as an "Excel Workbook".')
    workbook = _Workbook(main)
    sheets = []
    for sheet in main.root.iterfind("sheets/sheet"):
        label = "Sheet" if sheet.get("state", "visible") == "visible" else "Hidden sheet"
        lines = workbook.lines(sheet.attrib["name"], main.part(sheet.attrib["id"]))
        sheets.append("\n".join([labelled(label, sheet.attrib["name"]), *lines]))
    if not any("\n" in sheet for sheet in within_limit(sheets)):
        raise InvalidRequest("is empty.")
    return Document(("\n\n".join(sheets),), left_out=counted(main.package.left_out))


class _Workbook:
    def __init__(self, main: Part) -> None:
        self._main = main
        self._values = self._load(data_only=True)
        self._people = {
            each.get("id"): each.get("displayName") for part in main.related("person") for each in part.root
        }
        calculation = main.root.find("calcPr")
        # A program that can't calculate stores 0 for each formula, and asks Excel to calculate on opening.
        self._has_dummy_results = calculation is not None and calculation.get("fullCalcOnLoad") in ("1", "true")

    def lines(self, name: str, sheet: Part) -> Iterator[str]:
        remarks = self._comments(sheet)
        margins, lacks_results = self._scan(sheet, remarks)
        if name in self._values.sheetnames and hasattr(self._values[name], "iter_rows"):  # a chart's sheet has none
            cells = _cells(self._values[name])
            texts = (cell_text(cell.value, _number_format(cell)) for cell in cells.values())
            table = dict(zip(cells, within_limit(texts), strict=True))
            formulas = dict(self._uncalculated(name, cells)) if lacks_results else {}
            self._main.package.left_out["formula result"] += len(formulas)
            table |= formulas
            for place, notes in remarks.items():
                table[place] = " ".join([table.get(place, ""), *notes])
            yield from within_limit(_table(table, has_coordinates=bool(formulas)))
        for drawing in sheet.related("drawing"):
            yield from read_drawing(drawing.root, drawing, paragraphs)
        self._main.package.left_out["embedded file"] += len(sheet.related("oleObject") + sheet.related("package"))
        yield from margins

    @cached_property
    def _formulas(self) -> Any:
        return self._load(data_only=False)

    def _load(self, data_only: bool) -> Any:
        file = io.BytesIO(self._main.package.data)
        return openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)

    def _uncalculated(self, name: str, values: dict[Place, Any]) -> Iterator[tuple[Place, str]]:
        """Yields the place and the text of each formula that has no result."""
        for place, cell in _cells(self._formulas[name]).items():
            is_dummy = self._has_dummy_results and place in values and values[place].value in (0, time())
            if cell.data_type == "f" and (place not in values or is_dummy):
                # An array formula is an object that holds its text.
                yield place, labelled("Formula with no stored result", str(getattr(cell.value, "text", cell.value)))

    def _scan(self, sheet: Part, remarks: defaultdict[Place, list[str]]) -> tuple[list[str], bool]:
        """Returns a sheet's headers and footers, and whether a formula may lack its result. Links go to `remarks`."""
        margins, lacks_results = [], False
        for element in sheet.elements():
            if element.tag == "row":
                element.clear()
            elif element.tag == "c" and element.find("f") is not None:
                lacks_results |= self._has_dummy_results or not element.findtext("v")
            elif element.tag == "hyperlink" and (address := sheet.target(element.get("id"))):
                remarks[_place(element.attrib["ref"])].append(labelled("Link", address))
            elif element.tag in _MARGINS:
                parts = [_HEADER_CODES.sub(" ", part) for part in (element.text or "").split("&&")]
                text = " ".join("&".join(parts).split())
                if text and text != "Page":  # which LibreOffice gives every sheet
                    margins.append(labelled(_MARGINS[element.tag], text))
        return margins, lacks_results

    def _comments(self, sheet: Part) -> defaultdict[Place, list[str]]:
        """Returns each cell's comments. Excel repeats a thread of them as a note, for older versions."""
        comments = defaultdict(list)
        for each in (each for part in sheet.related("threadedComment") for each in part.root.iter("threadedComment")):
            text = comment(self._people.get(each.get("personId")), each.findtext("text", ""))
            comments[_place(each.attrib["ref"])].append(text)
        for each in (each for part in sheet.related("comments") for each in part.root.iter("comment")):
            comments.setdefault(_place(each.attrib["ref"]), [labelled("Note", run_text(each))])
        return comments


def _cells(sheet: Any) -> dict[Place, Any]:
    """Returns the cells that hold anything, or a formula whose result is an empty text."""
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut the sheet
    cells = (cell for row in sheet.iter_rows() for cell in row)
    return {(cell.row, cell.column): cell for cell in cells if cell.value is not None or cell.data_type == "str"}


def _number_format(cell: Any) -> str:
    try:
        return str(cell.number_format)
    except (IndexError, TypeError):  # it names a style that the file lacks, which Excel allows
        return "General"


def _table(cells: dict[Place, str], has_coordinates: bool) -> Iterator[str]:
    """Yields the rows and columns that hold anything. Coordinates let a reader follow a formula."""
    rows: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for (row, column), text in cells.items():
        if text.strip():
            rows[row][column] = text
    columns = sorted({column for row in rows.values() for column in row})
    if has_coordinates:
        yield table_row(["", *map(get_column_letter, columns)])
    for index, number in enumerate(sorted(rows)):
        if index and number - 1 not in rows and not has_coordinates:
            yield ""  # empty rows part one table from the next
        yield table_row([*[str(number)] * has_coordinates, *(rows[number].get(column, "") for column in columns)])


def _place(reference: str) -> Place:
    return coordinate_to_tuple(reference.partition(":")[0])
