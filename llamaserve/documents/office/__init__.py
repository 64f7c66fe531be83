"""Reads Word and Excel files, which are zip archives of XML parts."""

from llamaserve.core.errors import InvalidRequest
from llamaserve.documents.document import Document
from llamaserve.documents.office.excel import read_workbook
from llamaserve.documents.office.package import Package
from llamaserve.documents.office.word import read_word


def read_office_file(data: bytes) -> Document:
    package = Package(data)
    main = package.main_part()
    read = {"document": read_word, "workbook": read_workbook}.get(main.root.tag) if main else None
    if not (main and read):
        raise InvalidRequest(_why_not_read(package))
    return read(main)


def _why_not_read(package: Package) -> str:
    kinds = {
        "ppt/": "is a PowerPoint file, which can't be read. Save it as PDF.",
        "xl/workbook.bin": "is a binary Excel workbook, which can't be read. Save it as .xlsx.",
        "content.xml": "is an OpenDocument file, which can't be read. Save it as .docx, .xlsx or PDF.",
        "Index/": "is a Pages, Numbers or Keynote file, which can't be read. Export it as .docx, .xlsx or PDF.",
        "META-INF/container.xml": "is an EPUB book, which can't be read. Convert it to PDF or text.",
    }
    for start, message in kinds.items():
        if any(name.startswith(start) for name in package.archive.namelist()):
            return message
    return "is a zip archive, not a Word or Excel file. Unpack it, and attach the files in it."
