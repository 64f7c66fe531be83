import io
import re
from datetime import datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest

from llamaserve.documents.office import read_office_file
from llamaserve.documents.office.cells import cell_text
from tests.support.office import files_in, relationships, zip_of

SAMPLES = Path(__file__).with_name("samples")
SHEET = "xl/worksheets/sheet1.xml"


def xlsx_of(cells):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    for place, value in cells.items():
        workbook.active[place] = value
    workbook.save(file)
    return file.getvalue()


def lines(data):
    return read_office_file(data).text.splitlines()[1:]


def test_a_workbook_that_libreoffice_wrote_is_read_whole():
    assert read_office_file((SAMPLES / "accounts.xlsx").read_bytes()).text.splitlines() == [
        "[Sheet: Sales]",
        "| Shop | Date | Price | Discount | Postcode |",
        r"| Café \| Bar | 2024-03-01 | £1234.5 [Note: Paid late.] | 7.5% | 01234 |",
        "| Bakery [Link: https://example.invalid/shop] |  | -£20 |  |  |",
        "",
        "| Total |  | £1214.5 | #DIV/0! |  |",
        "[Text box: Figures are provisional.]",
        "",
        "[Hidden sheet: Costs]",
        "| Rent | 900 |",
    ]


@pytest.mark.parametrize("stored", [b"", b"<v>0</v>"], ids=["no result", "a dummy result"])
def test_a_formula_that_was_never_calculated_is_shown_with_the_coordinates(stored):
    files = files_in(xlsx_of({"B2": 4, "B3": "=B2*2"}))
    files[SHEET] = re.sub(rb"</f><v ?/>|</f><v></v>", b"</f>" + stored, files[SHEET])
    assert read_office_file(zip_of(files)).left_out == ("1 formula result",)
    assert lines(zip_of(files)) == ["|  | B |", "| 2 | 4 |", "| 3 | [Formula with no stored result: =B2*2] |"]


def test_far_cells_are_read_whatever_size_the_sheet_claims():
    files = files_in(xlsx_of({"A1": "near", "XFD100000": "far"}))
    files[SHEET] = files[SHEET].replace(b"A1:XFD100000", b"A1")
    assert lines(zip_of(files)) == ["| near |  |", "", "|  | far |"]


def test_a_thread_of_comments_is_read_once():
    files = files_in(xlsx_of({"A1": 1})) | {
        "xl/worksheets/_rels/sheet1.xml.rels": relationships(threadedComment="../t.xml", comments="/xl/c.xml"),
        "xl/t.xml": "<a>" + '<threadedComment ref="A1"><text>Why?</text></threadedComment>' * 2 + "</a>",
        "xl/c.xml": '<a><comment ref="A1"><t>Your version of Excel is old</t></comment></a>',
    }
    assert lines(zip_of(files)) == ["| 1 [Comment: Why?] [Comment: Why?] |"]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.1 + 0.2, "0.0", "0.3"),
        (4111111111111111, "General", "4111111111111111"),
        (0.07, "0%", "7%"),
        (7, '0"%"', "7%"),
        (-1234.5, "#,##0.00\\ [$€-407];[Red]-#,##0.00", "-1234.5 €"),
        (5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$5"),
        (2.5, '0.0" kg"', "2.5 kg"),
        (2500000, '0.0,,"M"', "2500000"),
        (501, "00000", "00501"),
        (True, "General", "TRUE"),
        (datetime(2024, 3, 1, 9, 0), "", "2024-03-01 09:00"),
        (time(0, 0, 5), "", "00:00:05"),
        (timedelta(hours=26, minutes=5), "", "26:05:00"),
        ("one_x000D_\ntwo", "", "one\ntwo"),
        ("_xD83C__xDF19_ _xD83C_", "", "🌙 \ufffd"),
    ],
)
def test_a_value_keeps_its_digits_and_its_unit(value, number_format, text):
    assert cell_text(value, number_format) == text
