import base64
import io
import random
import re
from pathlib import Path

import pytest
from PIL import Image

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.pdf import read_pdf, render_pages
from tests.support.pdfs import SCAN, Page, pdf_of, picture_at, text_at

SAMPLES = Path(__file__).with_name("samples")
ROWS = [["Item", "Ordered", "Delivered"], ["Bolts", "", "40"], ["Rope", "2", ""]]
TABLE = ["| Item | Ordered | Delivered |", "| Bolts |  | 40 |", "| Rope | 2 |  |"]
CELLS = [(60 + 100 * x, 700 - 20 * y, text) for y, row in enumerate(ROWS) for x, text in enumerate(row) if text]


def lines(drawing, entries=""):
    return read_pdf(pdf_of(Page(drawing, entries))).text.splitlines()[1:]


def drawn(cells):
    return "".join(text_at(*cell) for cell in cells)


def rules(xs, ys):
    verticals = (f"{x} {ys[0]} m {x} {ys[-1]} l S " for x in xs)
    return "".join([*verticals, *(f"{xs[0]} {y} m {xs[-1]} {y} l S " for y in ys)])


def test_a_report_that_libreoffice_wrote_is_read_whole():
    document = read_pdf((SAMPLES / "report.pdf").read_bytes())
    first, second = document.pages
    assert first.startswith(
        "[Page 1 of 2]\nHarbour works\nRepairs\nThe café’s pump is part AB-\n1234, and costs £80.^1"
    )
    for text in (
        "It moves 10^6 litres.",
        "| Bolts |  | 40 |\n| A long coil of tarred rope for the northern mooring | 2 | 1 |\n| Both together |  | 41 |",
        "| Day | Morning | Evening |\n| Monday |  | 3 |\n| Tuesday | 4 |  |",
        "Mind the tide.",
        "Before tax.",
        "Internal use only",
        "Check this figure.]",
        '[Link on "the manual": https://example.invalid/pump]',
    ):
        assert text in first
    prose = (SAMPLES / "report.fodt").read_text(encoding="utf-8").partition("The first dock")[2].partition("<")[0]
    assert prose in " ".join(second.split())
    assert (document.scans, document.left_out) == ((), ())


def test_a_filled_form_has_each_answer_beside_its_label():
    assert read_pdf((SAMPLES / "form.pdf").read_bytes()).text.splitlines()[1:] == [
        "Town: [town: Málaga]",
        "Phone: [phone: not filled in]",
        "Express: [express: checked]",
        "Gift: [gift: not checked]",
        "Small: [size, Small: not checked]",
        "Large: [size, Large: checked]",
        "Colour: [colour: Green]",
    ]


def test_the_answers_of_a_form_that_lists_no_fields_follow_their_long_labels():
    label = "Give the name of the town in which you were born"
    fields = (
        f"<< /Subtype /Widget /FT /Tx /T (f{y}) /V (Oslo) /Rect [330 {y - 3} 400 {y + 11}] >>" for y in (680, 640)
    )
    read = lines(drawn((50, y, label) for y in (700, 680, 660)), f"/Annots [{' '.join(fields)}]")
    assert [line.removeprefix("| ").removesuffix(" |").removeprefix(label).strip(" |") for line in read] == [
        "",
        "[f680: Oslo]",
        "",
        "[f640: Oslo]",
    ]


def test_a_hyphen_at_the_end_of_a_line_stays():
    assert read_pdf(pdf_of("Order AB-\n1234 is well-\nknown")).text == "[Page 1 of 1]\nOrder AB-\n1234 is well-\nknown"


def test_notes_and_marks_are_read_with_their_authors():
    annotations = """/Annots [
        << /Subtype /FreeText /Contents (Approved) /Rect [50 500 150 520] >>
        << /Subtype /StrikeOut /T (Editor) /Contents (No) /Rect [0 0 1 1] /QuadPoints [74 712 98 712 74 697 98 697] >>
        << /Subtype /Square /Rect [50 400 150 420] >> << /Subtype /Ink /Rect [50 300 150 320] >> ]"""
    document = read_pdf(pdf_of(Page(text_at(50, 700, "Pay 500 now"), annotations)))
    assert document.text.splitlines()[2:] == ["[Note: Approved]", '[Struck out "500" by Editor: No]', "[Handwriting]"]
    assert document.left_out == ("1 drawn mark",)


@pytest.mark.parametrize("grid", ["", rules([50, 150, 250, 350], [715, 695, 675, 655])], ids=["unruled", "ruled"])
@pytest.mark.parametrize("cells", [CELLS, sorted(CELLS, key=lambda cell: cell[0])], ids=["by row", "by column"])
@pytest.mark.parametrize("turn", ["", "0 1 -1 0 800 0 cm", "-1 0 0 -1 600 800 cm", "0 -1 1 0 -300 700 cm"])
def test_a_table_keeps_its_rows_and_its_empty_cells(grid, cells, turn):
    assert lines(f"{turn} {grid} {drawn(cells)}") == TABLE


def test_rows_with_no_rules_between_them_stay_apart():
    assert lines(rules([50, 150, 250, 350], [715, 695, 655]) + drawn([*CELLS, (260, 660, "7")]))[1:] == [
        "| Bolts |  | 40 |",
        "| Rope | 2 | 7 |",
    ]


def test_a_printed_spreadsheet_keeps_its_numbers_under_their_headings():
    cells = [
        (50, 700, "Qty"),
        (130, 700, "Unit"),
        (113, 686, "40"),
        (130, 686, "box"),
        (200, 686, "A"),
        (200, 700, "Bin"),
    ]
    assert lines(drawn(cells)) == ["| Qty | Unit | Bin |", "| 40 | box | A |"]


def test_numbers_that_only_their_spacing_parts_stay_apart():
    assert lines("BT /F 12 Tf 60 Tc 50 700 Td (30) Tj ET") == ["| 3 | 0 |"]


@pytest.mark.parametrize("seed", range(20))
def test_every_word_is_read_once_wherever_words_and_rules_stand(seed):
    chance = random.Random(seed)
    places = chance.sample([(x, y) for x in range(20, 540, 45) for y in range(100, 700, 13)], 150)
    cells = [(x, y + chance.random(), f"w{number}") for number, (x, y) in enumerate(places)]
    grids = (rules(*(sorted(chance.sample(range(10, 590), 4)) for _ in "xy")) for _ in range(seed % 4))
    read = re.findall(r"w\d+", " ".join(lines("".join(grids) + drawn(cells))))
    assert sorted(read) == sorted(text for _, _, text in cells)


def test_two_columns_of_prose_are_read_one_after_the_other():
    cells = [(x, 700 - 14 * row, f"Line {row} of the column that starts at {x}") for x in (50, 320) for row in range(4)]
    assert lines(drawn(cells)) == [text for _, _, text in cells]


@pytest.mark.parametrize(
    ("drawing", "mark"),
    [
        (SCAN, "[Scanned page]"),
        (picture_at(0, 0, 600, 800), "[Scanned page]"),
        (picture_at(0, 0, 600, 800) + text_at(400, 20, "Scanned by an app"), "[Scanned page]"),
        (picture_at(0, 0, 600, 800) + text_at(50, 400, "A slide"), "[Picture]"),
        (picture_at(50, 400, 200, 200) + text_at(50, 760, "A title"), "[Picture]"),
        (picture_at(50, 700, 30, 30) + text_at(50, 400, "Under a logo"), "Under a logo"),
        ("1 g 0 0 600 800 re f", "[Page 2 of 2]"),
    ],
    ids=["outlines", "scan", "stamped scan", "slide", "figure", "logo", "blank"],
)
def test_a_scan_is_told_from_a_page_with_a_picture_and_from_a_blank_one(drawing, mark):
    document = read_pdf(pdf_of("Text", Page(drawing)))
    assert document.text.splitlines()[-1] == mark
    assert document.scans == ((2,) if mark == "[Scanned page]" else ())
    assert document.left_out == (("1 picture",) if mark == "[Picture]" else ())


def test_glyphs_that_name_no_character_are_counted_and_a_page_of_them_is_a_scan():
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding << /Differences [97 /g1 /g2] >> >>"
    fonts = f"/Resources << /Font << /F {font} >> >>"
    document = read_pdf(pdf_of(Page(text_at(50, 400, "Cost: ab"), fonts), Page(text_at(50, 400, "abab!"), fonts)))
    assert document.pages[0] == "[Page 1 of 2]\nCost: \ufffd\ufffd"
    assert (document.left_out, document.scans) == (("2 unreadable characters",), (2,))


def test_a_page_is_rendered_large_enough_to_read():
    (url,) = render_pages(pdf_of("Text", ""), (2,))
    image = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))))
    assert (image.height, image.getpixel((500, 900)), image.getpixel((5, 5))) == (1754, (0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize(
    ("pdf", "cause"),
    [
        (pdf_of("Secret", password=True), "needs a password"),
        (pdf_of(Page("")), "is empty"),
        (pdf_of("Please wait", catalog="/NeedsRendering true /AcroForm << /Fields [] /XFA [] >>"), "XFA form"),
    ],
    ids=["password", "blank", "XFA"],
)
def test_a_refusal_names_its_cause(pdf, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read_pdf(pdf)
