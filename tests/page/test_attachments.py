import base64
import io
import json
import re

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import button, chat, downloaded, last_reply, picker, prompt, reload, send, sent, upload
from tests.support.pdfs import pdf_of
from tests.support.projectors import base64_of, empty_png, file_of, noise
from tests.support.server import wait_until

PICTURE = upload("cat.png", file_of(noise(1)), "image/png")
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
    chips = attach(page, upload("a.py", b"if x:\n    y = '```'\n"), upload("b.pdf", pdf_of("Café", "", "End")))
    expect(chips.last).to_contain_text("Pages with no text, left out: 1 of 3.")
    costs = [int(re.fullmatch(r"(\d+) tokens", text)[1]) for text in chips.get_by_role("status").all_text_contents()]
    with sent(page) as request:
        reply = chat(page, "Sum up")
    code, document = "File: \"a.py\"\n````\nif x:\n    y = '```'\n````\n", 'File: "b.pdf"\n```\nCafé\n\nEnd\n```\n'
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


def test_a_file_that_cannot_be_used_says_why(page, tmp_path):
    files = {
        "probably a scan": upload("scan.pdf", pdf_of("")),
        "binary": upload("a.out", b"\x7fELF\0\1"),
        "not UTF-8": upload("old.txt", "Привет".encode("cp1251")),
        "empty": upload("empty.txt", b""),
        "too large: it has more than 2,000,000 characters": upload("long.log", b"a" * 2_000_001),
        "damaged": upload("cut.png", PICTURE["buffer"][:200], "image/png"),
    }
    expect(attach(page, *files.values()).locator(".error")).to_contain_text(list(files))
    with (tmp_path / "film.mp4").open("wb") as film:
        film.truncate(21 * 2**20)
    page.locator("#attach-files").set_input_files(tmp_path / "film.mp4")
    expect(page.locator("#tray li").last).to_contain_text("too large: 21 MiB")
    expect(attach(page, upload("book.txt", b"a" * 5000)).last).to_contain_text("more than the context of 4,096")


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
        ("pdf", pdf_of("Secret", password=True), "needs a password"),
        ("pdf", b"%PDF-1.4 and no more", "is damaged"),
        ("picture", base64.b64decode(empty_png(30_000)), "is too large"),
    ],
    ids=["password", "damaged", "too-large"],
)
def test_a_refusal_names_its_cause(server, route, data, cause):
    answer = httpx.post(f"{server.url}/page/{route}", json={"data": base64.b64encode(data).decode()}, timeout=120)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]
