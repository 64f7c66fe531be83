from pathlib import Path

import pytest

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.office import read_office_file
from tests.support.office import docx_of, paragraph, run

SAMPLES = Path(__file__).with_name("samples")
REPORT = """\
[Header: Harbour works]

# Repairs
The café’s pump is part AB-
1234, and costs £80.[^1]
It moves 10^6 litres.[Comment by Reviewer: Check this figure.]
See [the manual](https://example.invalid/pump) first.
1. Drain the dock.
  (a) Close the gate.
2. Fit the pump.

| Item | Ordered | Delivered |
| Bolts |  | 40 |
| A long coil of tarred rope for the northern mooring | 2 | 1 |
| Both together |  | 41 |

Hours worked:

| Day | Morning | Evening |
| Monday |  | 3 |
| Tuesday | 4 |  |

[Text box: Mind the tide.]
History
"""
BOX = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
PICTURE = '<w:drawing><a:docPr descr="A crane"/><a:pic/></w:drawing>'


def read(body, **parts):
    return read_office_file(docx_of(body, **parts)).text


def test_a_report_that_libreoffice_wrote_is_read_whole():
    document = read_office_file((SAMPLES / "report.docx").read_bytes())
    assert document.text.startswith(REPORT)
    assert document.text.endswith("replaced four times.\n\n[^1]: Before tax.\n[Footer: Internal use only]")
    assert document.left_out == ()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"<w:del><w:r><w:delText>5</w:delText></w:r></w:del><w:ins>{run('6')}</w:ins>", "[Deleted: 5][Inserted: 6]"),
        (f"<w:moveFrom>{run('Once')}</w:moveFrom><w:moveTo>{run('Once')}</w:moveTo>", "Once"),
        (run("O", "<w:strike/>") + run("ld", "<w:strike/>") + run("!", '<w:strike w:val="0"/>'), "~~Old~~!"),
        (run("Unseen", "<w:vanish/>"), "[Hidden: Unseen]"),
        (f"<w:sdt><w:sdtContent><w:unknown>{run('Inside')}</w:unknown></w:sdtContent></w:sdt>", "Inside"),
        ("<w:r><w:t>AB</w:t><w:noBreakHyphen/><w:t>1</w:t><w:softHyphen/><w:tab/><w:t>2</w:t></w:r>", "AB-1\t2"),
        (f"<w:r><w:instrText>PAGE</w:instrText></w:r>{run('3')}", "3"),
        ('<w:r><w:instrText>HYPERLINK "mailto:a"</w:instrText></w:r>', "[Link: mailto:a]"),
        ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
        ('<w:r><w:ffData><w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox></w:ffData></w:r>', "[checked]"),
        ('<w:ddList><w:result w:val="1"/><w:listEntry w:val="No"/><w:listEntry w:val="Yes"/></w:ddList>', "Yes"),
        (f"<mc:Choice><w:drawing>{BOX}</w:drawing></mc:Choice><mc:Fallback>{BOX}</mc:Fallback>", "[Text box: Boxed]"),
        ("<m:oMath><m:f><m:num><m:t>1</m:t></m:num><m:den><m:t>2x</m:t></m:den></m:f></m:oMath>", "$(1/(2x))$"),
        ("<m:oMath><m:rad><m:deg/><m:e><m:t>a</m:t><m:sup><m:t>2</m:t></m:sup></m:e></m:rad></m:oMath>", "$√(a^2)$"),
    ],
    ids=lambda value: value[:20],
)
def test_what_a_paragraph_can_hold(content, text):
    assert read(paragraph(content)) == text


def test_clauses_have_the_numbers_that_word_shows():
    def level(index, form, text):
        return (
            f'<w:lvl w:ilvl="{index}"><w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/></w:lvl>'
        )

    def listed(index, id=1):
        return f'<w:numPr><w:ilvl w:val="{index}"/><w:numId w:val="{id}"/></w:numPr>'

    levels = level(0, "upperRoman", "Art. %1") + level(1, "decimal", "%1.%2") + level(2, "bullet", "o")
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride>'
    numbering = f"""<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>
        <w:num w:numId="1"><w:abstractNumId w:val="7"/></w:num>
        <w:num w:numId="2"><w:abstractNumId w:val="7"/>{restart}</w:num>"""
    styles = f"""<w:style w:styleId="Clause"><w:pPr>{listed(0)}</w:pPr></w:style>
        <w:style w:styleId="Mine"><w:basedOn w:val="Clause"/></w:style>"""
    styled = '<w:pStyle w:val="Mine"/>'
    items = (
        styled,
        listed(1),
        listed(1),
        listed(2),
        styled,
        listed(1),
        listed(0, id=2),
        listed(0, id=2),
        listed(0, id=0),
    )
    text = read("".join(paragraph("x", each) for each in items), numbering=numbering, styles=styles)
    labels = [line.removesuffix("x").strip() for line in text.splitlines()]
    assert labels == ["Art. I", "I.1", "I.2", "-", "Art. II", "II.1", "Art. IX", "Art. X", ""]


def test_a_chart_gives_its_values():
    def points(name, *values):
        each = (f'<c:pt idx="{index}"><c:v>{value}</c:v></c:pt>' for index, value in enumerate(values) if value)
        return f"<c:{name}>{''.join(each)}</c:{name}>"

    series = points("tx", "Rain") + points("cat", "May", "June") + points("val", None, 40)
    body = paragraph('<w:drawing><c:chart r:id="chart"/></w:drawing>')
    text = read(body, chart=f"<a:p><a:t>Weather</a:t></a:p><c:ser>{series}</c:ser>")
    assert text == "[Chart: Weather\n|  | May | June |\n| Rain |  | 40 |]"


def test_pictures_are_named_as_left_out_and_a_file_of_nothing_else_is_refused():
    document = read_office_file(docx_of(paragraph(PICTURE + run(" Look")) * 2))
    assert (document.text.splitlines()[0], document.left_out) == ("[Picture: A crane] Look", ("2 pictures",))
    with pytest.raises(InvalidRequest, match="only pictures"):
        read(paragraph(PICTURE))


def test_text_that_a_program_left_for_word_to_convert_is_not_skipped():
    with pytest.raises(InvalidRequest, match="Open it in Word"):
        read(paragraph("Title") + '<w:altChunk r:id="html"/>')
