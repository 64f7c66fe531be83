"""Small PDFs, written by hand."""

import zlib
from dataclasses import dataclass

SCAN = "50 50 400 600 re f"


@dataclass
class Page:
    drawing: str
    entries: str = ""  # of its dictionary, such as its annotations
    is_packed: bool = False


def text_at(x, y, text, size=12):
    return f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET "


def picture_at(x, y, width, height):
    return f"q {width} 0 0 {height} {x} {y} cm BI /W 2 /H 1 /CS /G /BPC 8 /F /AHx ID 00c0> EI Q "


def pdf_of(*pages, password=False, catalog=""):
    """Each page is a `Page` or its text. One with no text stands for a scan."""
    kids = " ".join(f"{4 + 2 * place} 0 R" for place in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 800] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for page in pages:
        if isinstance(page, str):
            lines = " ".join(f"({line}) Tj T*" for line in page.splitlines())
            page = Page(f"BT /F 12 Tf 14 TL 50 700 Td {lines} ET" if page else SCAN)
        stream = zlib.compress(page.drawing.encode()).hex() if page.is_packed else page.drawing
        filters = "/Filter [/ASCIIHexDecode /FlateDecode]" * page.is_packed
        entries = f"/Resources << /Font << /F 3 0 R >> >> /Contents {len(objects) + 2} 0 R {page.entries}"
        objects += [
            f"<< /Type /Page /Parent 2 0 R {entries} >>",
            f"<< /Length {len(stream)} {filters} >>\nstream\n{stream}\nendstream",
        ]
    file, index = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        index += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>" * password
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {lock} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {len(objects) + 1}\n{index}{trailer}".encode("cp1252")
