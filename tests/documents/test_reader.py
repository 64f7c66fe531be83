import asyncio
import io
import zipfile

import pytest

from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.documents import reader as reader_module
from llamaserve.documents.reader import DocumentReader
from llamaserve.documents.text import WrongEncoding
from llamaserve.registry.child import ChildLimiter
from tests.support.office import docx_of, paragraph, relationships, zip_of
from tests.support.pdfs import Page, pdf_of, text_at

pytestmark = pytest.mark.anyio

TABLE = "name,price\nZoë,€5\n"
COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500)


@pytest.fixture
def children_run():
    return []


@pytest.fixture
def reader(children_run):
    limiter = ChildLimiter()

    def run(work):
        children_run.append(work)
        return limiter.run("document", work)

    return DocumentReader(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
async def test_unicode_text_reads_alike_however_it_was_saved(reader, encoding, ending):
    assert (await reader.read(TABLE.replace("\n", ending).encode(encoding))).text == TABLE


async def test_other_text_needs_its_encoding_named(reader):
    with pytest.raises(WrongEncoding, match=r"line 2 has the byte 0xEB.*CSV UTF-8"):
        await reader.read(TABLE.encode("cp1252"))
    assert (await reader.read(TABLE.encode("cp1252"), "Windows-1252")).text == TABLE
    assert (await reader.read(TABLE.encode("utf-8-sig"), "Windows-1252")).text == TABLE  # its mark is surer
    with pytest.raises(WrongEncoding, match="is not shift_jis text"):
        await reader.read(TABLE.encode("cp1252"), "shift_jis")


@pytest.mark.parametrize("name", ["klingon", "zlib", "rot13", "punycode", "a\0"])
async def test_a_name_that_is_no_encoding_is_refused(reader, name):
    with pytest.raises(InvalidRequest, match="no encoding"):
        await reader.read(b"text", name)


async def test_a_file_s_kind_is_read_from_its_bytes(reader):
    assert (await reader.read(b"A PDF starts with %PDF-1.4")).text == "A PDF starts with %PDF-1.4"
    assert (await reader.read(b"HTTP/1.1 200 OK\r\n\r\n" + pdf_of("Hi"))).text == "[Page 1 of 1]\nHi"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "is empty"),
        (b"\x7fELF\2\1\1\0\xff", "is a binary file"),
        (b"\0\0\0\x18ftypmp42\xff", "is a binary file"),
        (rb"{\rtf1\ansi Hi}", "RTF.*Save it as .docx"),
        (COMPOUND_FILE, "older Office format.*Save it as"),
        (COMPOUND_FILE + "EncryptedPackage".encode("utf-16-le"), "needs a password"),
        (zip_of({"content.xml": ""}), "OpenDocument.*Save it as"),
        (zip_of({"_rels/.rels": relationships(officeDocument="ppt/a.xml"), "ppt/a.xml": "<a/>"}), "PowerPoint.*PDF"),
        (zip_of({"a.txt": "Hi"}), "zip archive.*Unpack"),
        (docx_of(paragraph("Hi"))[:300], "damaged or cut short"),
        (pdf_of("Hi")[:100], "damaged or cut short"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
async def test_a_kind_that_is_not_read_says_how_to_save_it(reader, data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await reader.read(data)


async def test_a_file_is_parsed_once_and_so_is_one_that_is_refused(reader, children_run):
    outcomes = await asyncio.gather(*map(reader.read, [pdf_of("Hi"), b"%PDF-"] * 3), return_exceptions=True)
    assert [type(each).__name__ for each in outcomes] == ["Document", "InvalidRequest"] * 3
    assert len(children_run) == 2


async def test_the_cache_is_bounded(monkeypatch, children_run, request):
    monkeypatch.setattr(reader_module, "_CACHED_CHARACTERS", 1500)
    reader = request.getfixturevalue("reader")
    for text in ("One", "Two", "One"):
        await reader.read(docx_of(paragraph(text)))
    assert len(children_run) == 3


async def test_a_thousand_pages_are_read(reader):
    document = await reader.read(pdf_of(*(f"Text {number}" for number in range(1, 1001))))
    assert (len(document.pages), document.pages[-1]) == (1000, "[Page 1000 of 1000]\nText 1000")


async def test_a_zip_that_unpacks_to_gigabytes_is_refused_from_its_index(reader):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("word/document.xml", "<document/>")
        archive.filelist[0].file_size = 3 * 2**30  # packing that much would take this test many seconds
    with pytest.raises(LimitExceeded, match="unpacks to 3,072 MiB"):
        await reader.read(file.getvalue())


async def test_a_file_with_too_much_text_is_refused(reader):
    with pytest.raises(LimitExceeded, match="more than 5,000,000 characters"):
        await reader.read(docx_of(paragraph("a" * 1000) * 5001))


async def test_a_file_that_takes_too_much_memory_or_time_is_refused(reader, monkeypatch):
    heavy = Page(text_at(50, 400, "a") * 2_000_000, is_packed=True)
    monkeypatch.setattr(reader_module, "MOST_MEMORY", 2**27)
    with pytest.raises(LimitExceeded, match="memory to read"):
        await reader.read(pdf_of(heavy))
    monkeypatch.undo()
    monkeypatch.setattr(reader_module, "_MOST_SECONDS", 0.2)
    with pytest.raises(LimitExceeded, match="s to read"):
        await reader.read(pdf_of(heavy, "More"))
