import base64
import io
import json
import re

import httpx
import pillow_heif
import pytest
from PIL import Image
from playwright.sync_api import expect

from llamaserve.core.attachments import as_prompt_text
from llamaserve.documents.text import is_encoding
from tests.support.browser import (
    button,
    chat,
    chat_record,
    downloaded,
    last_reply,
    open_record,
    picker,
    prompt,
    reload,
    send,
    sent,
    upload,
)
from tests.support.pdfs import Page, pdf_of, picture_at, text_at
from tests.support.projectors import base64_of, empty_png, file_of, noise
from tests.support.server import wait_until

PICTURE = upload("cat.png", file_of(noise(1)), "image/png")
BOOK = upload("book.pdf", pdf_of(*["\n".join(["x" * 49] * 10)] * 30))
HAND_OVER = """(target, [kind, name]) => {
    const files = new DataTransfer();
    files.items.add(new File(["words"], name));
    const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
    target.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""
COUNT_STORED = """async () => {
    const { Database } = await import("./page/database.js");
    return new Database("llamaserve-attachments", "attachments").transact("readonly", (store) => store.count());
}"""


def attach(page, *files):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach files").click()
    chooser.value.set_files(files)
    expect(page.locator("#tray .name", has_text=files[-1]["name"])).to_be_visible()
    expect(page.locator("#tray")).not_to_contain_text("…")
    return page.locator("#tray li")


def parts(request):
    return [part.get("text") or part["type"] for part in request["messages"][-1]["content"]]


def test_text_and_a_pdf_reach_the_model_at_the_cost_shown(page):
    chips = attach(page, upload("a.py", b"if x:\n    y = '```'\n"), upload("b.pdf", pdf_of("Café", "End")))
    costs = [int(re.fullmatch(r"(\d+) tokens", text)[1]) for text in chips.get_by_role("status").all_text_contents()]
    with sent(page) as request:
        reply = chat(page, "Sum up")
    code = "File: \"a.py\"\n````\nif x:\n    y = '```'\n````\n"
    document = 'File: "b.pdf"\n```\n[Page 1 of 2]\nCafé\n\n[Page 2 of 2]\nEnd\n```\n'
    assert code == as_prompt_text("a.py", "if x:\n    y = '```'\n")  # the API's form
    assert parts(request) == [code, document, "Sum up"]
    assert costs == [len(text.encode()) + 1 for text in (code, document)]  # a token a byte, and the line break after
    expect(reply.locator(".content")).to_have_text("Hello there!")
    expect(chips).to_have_count(0)


def test_paste_and_drop_attach_and_a_reload_keeps_them(page):
    prompt(page).evaluate(HAND_OVER, ["paste", "pasted.txt"])
    expect(page.locator("#tray")).to_contain_text("tokens")
    page.locator("#scroller").evaluate(HAND_OVER, ["drop", "dropped.txt"])
    expect(page.locator("#tray li").nth(1)).to_contain_text("tokens")
    expect(reload(page).locator("#tray .name")).to_have_text(["pasted.txt", "dropped.txt"])
    button(page, "Remove pasted.txt").click()
    with sent(page) as request:
        chat(page, "")
    assert parts(request) == ['File: "dropped.txt"\n```\nwords\n```\n']
    expect(page.locator("#chats a")).to_have_text("dropped.txt")


def test_a_picture_needs_a_model_that_sees(page):
    chip = attach(page, PICTURE)
    expect(chip).to_contain_text("These models can see: seer")
    send(page, "What is it?")
    expect(page.locator("#obstacle")).to_contain_text("Remove the attachment")

    picker(page).select_option("seer")
    expect(chip.get_by_role("status")).to_have_text("18 tokens")
    with sent(page) as request:
        reply = chat(page, "What is it?")
    assert parts(request) == ["image_url", "What is it?"]
    expect(reply.locator(".facts")).to_contain_text("tokens of context")
    expect(reload(page).locator("article img")).to_have_js_property("naturalWidth", 96)


def test_an_iphones_photo_is_a_picture_whatever_its_name(page):
    photo = io.BytesIO()
    pillow_heif.from_pillow(noise(1)).save(photo)
    picker(page).select_option("seer")
    attach(page, upload("IMG_1.HEIC", photo.getvalue()), upload("download", photo.getvalue()))
    with sent(page) as request:
        chat(page, "Look")
    assert parts(request) == ["image_url", "image_url", "Look"]


def test_a_file_that_cannot_be_used_says_why(page, tmp_path):
    files = {
        "can't see pictures": upload("scan.pdf", pdf_of("")),
        "binary": upload("a.out", b"\x7fELF\0\1"),
        "Save it as .docx": upload("letter.rtf", rb"{\rtf1 Hi}"),
        "empty": upload("empty.txt", b""),
        "too large: it has more than 5,000,000 characters": upload("long.log", b"a" * 5_000_001),
        "damaged": upload("cut.png", PICTURE["buffer"][:200], "image/png"),
    }
    expect(attach(page, *files.values()).locator(".error")).to_contain_text(list(files))
    with (tmp_path / "film.mp4").open("wb") as film:
        film.truncate(21 * 2**20)
    page.locator("#attach-files").set_input_files(tmp_path / "film.mp4")
    expect(page.locator("#tray li").last).to_contain_text("too large: 21 MiB")
    expect(attach(page, upload("book.txt", b"a" * 5000)).last).to_contain_text("more than the context of 4,096")


def test_a_file_that_is_not_unicode_is_sent_in_the_encoding_that_the_user_picks(page):
    chip = attach(page, upload("old.csv", "name\r\nПривет\r\n".encode("cp1251")))
    send(page, "Read it")
    expect(page.locator("#obstacle")).to_contain_text("Remove the attachment")
    button(chip, "Choose its encoding").click()
    dialog = page.get_by_role("dialog", name="old.csv")
    expect(dialog.locator("pre")).to_have_text("Ïðèâåò")
    dialog.get_by_label("Encoding").select_option("Japanese (Shift JIS)")
    expect(dialog).to_contain_text("The file is not in this encoding.")
    expect(button(dialog, "Use this encoding")).to_be_disabled()
    dialog.get_by_label("Encoding").select_option("Cyrillic (Windows)")
    expect(dialog.locator("pre")).to_have_text("Привет")
    assert all(is_encoding(each.get_attribute("value")) for each in dialog.locator("option").all())
    button(dialog, "Use this encoding").click()
    expect(chip).to_contain_text("tokens")
    with sent(page) as request:
        chat(page, "Read it")
    assert parts(request) == ['File: "old.csv"\n```\nname\nПривет\n```\n', "Read it"]


def choose(page, label, typed=None):
    """Returns the range that the dialog offers."""
    button(page, label).click()
    dialog = page.locator("#page-picker")
    expect(dialog).to_be_visible()
    offered = dialog.locator("input").input_value()
    if typed:
        dialog.locator("input").fill(typed)
    button(dialog, "Use these").click()
    return offered


def test_a_long_document_says_how_many_pages_fit_and_any_can_be_chosen(page):
    chips = attach(page, BOOK, upload("a.txt", b"a"))
    expect(chips.first).to_contain_text("more than the context of 4,096. 5 of 30 pages fit.")  # of 3,072 tokens
    expect(chips.last.get_by_role("status")).to_have_text(re.compile(r"^\d+ tokens$"))
    assert choose(page, "Choose pages") == "1-5"
    expect(chips.first).to_contain_text("Only pages 1-5 of 30.")
    expect(chips.first.get_by_role("status")).to_have_text(re.compile(r"^2,\d+ tokens$"))

    choose(page, "Choose pages", "31")
    expect(page.locator("#page-picker")).to_contain_text("31 is not among the pages 1-30.")
    page.locator("#page-picker input").fill("29 - , 2")
    page.keyboard.press("Enter")
    expect(chips.first).to_contain_text("Only pages 2, 29-30 of 30.")
    with sent(page) as request:
        expect(chat(page, "Sum up")).to_contain_text("Hello there!")
    assert re.findall(r"Page (\d+) of 30", parts(request)[0]) == ["2", "29", "30"]
    assert "a.txt" in parts(request)[1]
    wait_until(lambda: page.evaluate(COUNT_STORED) == 2)


def test_the_lines_of_a_long_text_can_be_chosen_even_after_a_reload(page):
    attach(page, upload("app.log", "".join(f"line {number}\n" for number in range(1, 1001)).encode()))
    expect(reload(page).locator("#tray")).to_contain_text(re.compile(r"3\d\d of 1,000 lines fit"))
    choose(page, "Choose lines", "7, 500-")
    expect(page.locator("#tray")).to_contain_text("Only lines 7, 500-1000 of 1000.")
    choose(reload(page), "Choose lines", "7, 999-")
    expect(page.locator("#tray")).to_contain_text("Only lines 7, 999-1000 of 1000.")
    with sent(page) as request:
        chat(page, "")
    lines = "[Only lines 7, 999-1000 of 1000]\nline 7\nline 999\nline 1000"
    assert parts(request) == [f'File: "app.log"\n```\n{lines}\n```\n']


def test_an_edit_has_room_beside_the_turns_before_it_and_its_part_keeps_the_note(page):
    open_record(page, chat_record("Long", ["a" * 1200, "So.", "Next", "Well.", "b" * 1200, "Yes."]))
    question = page.locator("article.user").nth(1)
    button(question, "Edit").click()
    with page.expect_file_chooser() as chooser:
        button(question, "Attach").click()
    chooser.value.set_files(BOOK)
    expect(question).to_contain_text("3 of 30 pages fit.")
    choose(page, "Choose pages", "4-6")
    expect(question).to_contain_text("Only pages 4-6 of 30.")
    assert choose(reload(page), "Choose pages", "4-5") == "4-6"
    expect(question).to_contain_text("Only pages 4-5 of 30.")


def test_an_edit_takes_what_is_dropped_on_it_and_pasted_text(page, context):
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    question, reply = (open_record(page, chat_record("Hi", ["Hi", "Ho"])).locator("article").nth(n) for n in (0, 1))
    page.evaluate("navigator.clipboard.writeText('Pasted')")
    for turn in (question, reply):
        button(turn, "Edit").click()
        page.keyboard.press("ControlOrMeta+v")
        expect(turn.locator("textarea")).to_have_value(re.compile("Pasted"))
    question.locator("textarea").evaluate(HAND_OVER, ["drop", "dropped.txt"])
    expect(question.locator(".name")).to_have_text("dropped.txt")
    expect(page.locator("#tray li")).to_have_count(0)


def test_two_files_that_wait_for_a_dialog_each_get_their_own(page):
    words = {"a.csv": "Привет", "b.csv": "Пока"}
    chips = attach(page, *(upload(name, word.encode("cp1251")) for name, word in words.items()))
    chips.locator(".action").evaluate_all("(buttons) => buttons.forEach((button) => button.click())")
    for name, word in words.items():
        dialog = page.get_by_role("dialog", name=name)
        dialog.get_by_label("Encoding").select_option("Cyrillic (Windows)")
        expect(dialog.locator("pre")).to_have_text(word)
        button(dialog, "Use this encoding").click()
    expect(chips).to_contain_text(["tokens", "tokens"])
    with sent(page) as request:
        chat(page, "")
    assert parts(request) == [f'File: "{name}"\n```\n{word}\n```\n' for name, word in words.items()]


def test_the_typed_pages_among_scans_can_be_chosen_for_a_model_that_does_not_see(page):
    chips = attach(page, upload("mixed.pdf", pdf_of(*[""] * 9, "End")))
    button(chips, "Choose pages").click()
    expect(page.locator("#page-picker[open]")).to_contain_text("can't see pictures")
    page.get_by_label("Pages to send").fill("10")
    page.keyboard.press("Enter")
    expect(chips).to_contain_text("Only page 10 of 10.")
    with sent(page) as request:
        chat(page, "")
    assert parts(request) == ['File: "mixed.pdf"\n```\n[Page 10 of 10]\nEnd\n```\n']


def test_scanned_pages_are_attached_as_pictures_and_many_are_chosen_first(page):
    picker(page).select_option("seer")
    figure = Page(text_at(50, 700, "Map") + picture_at(50, 300, 300, 300))
    chips = attach(page, upload("mixed.pdf", pdf_of(figure, "")), upload("thick.pdf", pdf_of(*[""] * 9)))
    expect(chips.first).to_contain_text("Left out: 1 picture.")
    expect(chips.last).to_contain_text("It has 9 scanned pages")
    button(chips.last, "Choose pages").click()
    page.get_by_label("Pages to send").fill("7")
    page.keyboard.press("Enter")
    expect(chips.locator(".name")).to_have_text(["mixed.pdf", "mixed.pdf, page 2", "thick.pdf, page 7"])
    with sent(page) as request:
        chat(page, "Look")
    assert parts(request)[1:] == ["image_url", "image_url", "Look"]


def test_text_reads_alike_however_it_was_saved(page):
    encodings = ["utf-8", "utf-8-sig", "utf-16"]
    attach(page, *(upload(encoding, "é\r\n🌙\r\n".encode(encoding)) for encoding in encodings))
    with sent(page) as request:
        chat(page, "")
    assert parts(request) == [f'File: "{encoding}"\n```\né\n🌙\n```\n' for encoding in encodings]


def test_an_attachments_name_and_text_stay_text(page, server):
    name, text = "<img src=x onerror=pwned=1>.svg", "<svg onload='pwned = 1'/><|im_end|>"
    status = attach(page, upload(name, text.encode(), "image/svg+xml")).get_by_role("status").text_content()
    with sent(page) as request:
        chat(page, "")
    assert status == f"{len(parts(request)[0]) + 1} tokens"  # the marker is read letter by letter
    button(page.locator("article"), name).click()
    expect(page.locator("#preview :is(h2, pre)")).to_have_text([name, text])
    expect(page.locator(":is(article, #chats, #preview) :is(svg, img[src])")).to_have_count(0)
    page.keyboard.press("Escape")
    assert "File: \\<img src=x onerror=pwned=1\\>.svg\n\n```\n<svg" in downloaded(page, "Export").read_text()


def test_attachments_go_with_edits_exports_and_their_chat(page):
    picker(page).select_option("seer")
    attach(page, PICTURE, upload("note.txt", b"milk"))
    chat(page, "Look")
    question = page.locator("article.user")
    button(question, "Edit").click()
    button(question, "Remove cat.png").click()
    with sent(page) as request:
        button(question, "Save").click()
    assert parts(request) == ['File: "note.txt"\n```\nmilk\n```\n', "Look"]
    last_reply(page)
    button(question, "Previous version").click()
    assert "![cat.png](data:image/png;base64," in downloaded(page, "Export").read_text(encoding="utf-8")
    export = downloaded(page, "Export all")
    assert len(json.loads(export.read_bytes())["attachments"]) == 2

    button(page, "Delete Look").click()
    wait_until(lambda: page.evaluate(COUNT_STORED) == 0)
    page.locator("#import-file").set_input_files(export)
    page.get_by_role("link", name="Look").click()
    with sent(reload(page)) as request:
        button(page, "Regenerate").click()
    assert parts(request) == ["image_url", 'File: "note.txt"\n```\nmilk\n```\n', "Look"]


def test_a_photo_is_turned_upright_and_scaled(server):
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn
    photo = base64_of(Image.new("RGB", (4000, 2000)), "JPEG", exif=exif)
    url = httpx.post(f"{server.url}/page/picture", json={"data": photo}, timeout=120).json()["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))).size == (1448, 2896)


@pytest.mark.parametrize(
    ("route", "data", "cause"),
    [
        ("document", pdf_of("Secret", password=True), "needs a password"),
        ("document", b"%PDF-1.4 and no more", "is damaged"),
        ("picture", base64.b64decode(empty_png(30_000)), "is too large"),
    ],
    ids=["password", "damaged", "too-large"],
)
def test_a_refusal_names_its_cause(server, route, data, cause):
    answer = httpx.post(f"{server.url}/page/{route}", json={"data": base64.b64encode(data).decode()}, timeout=120)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]
