"""The chat page in a real browser, against the real server."""

import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.scripts import agent, chatml
from tests.support.server import serve

HOSTILE = ("<script>window.pwned = 1</script>", "<img src=x onerror='pwned = 1'>", " ![a](http://a.test/a.png)")
MODELS = {
    "hello": chatml("Hello", " **there**", "!"),
    "endless": {"path": chatml("```python\nx = 1\n```\n", "and on ", loop_from=1, context=131072), "loop_guard": False},
    "hostile": chatml(*HOSTILE),
    "thinker": agent("<think>", "\nLet me see.\n", "</think>", "\n\nFour."),
    "silent": chatml(context=64),
}
PUT_RECORD = """record => new Promise(done => {
    indexedDB.open("llamaserve").onsuccess = ({ target }) => {
        const transaction = target.result.transaction("chats", "readwrite");
        transaction.objectStore("chats").put(record);
        transaction.oncomplete = done;
    };
})"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("page"), MODELS) as server:
        yield server


@pytest.fixture
def context(browser, server):
    """A fresh profile, in which no script may fail, break the policy or ask another server for anything."""
    faults = []
    with browser.new_context(base_url=server.url) as context:
        context.set_default_timeout(30_000)
        context.on("weberror", lambda failure: faults.append(failure.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        context.on("request", lambda request: "://127.0.0.1:" in request.url or faults.append(request.url))
        yield context
    assert faults == []


@pytest.fixture
def page(context):
    return open_tab(context, "/")


def open_tab(context, url):
    page = context.new_page()
    page.goto(url)
    expect(page.get_by_label("Model", exact=True)).not_to_have_value("")
    return page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def send(page, text, model=None):
    if model:
        page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def last_reply(page):
    expect(button(page, "Send")).to_be_visible()
    return page.locator("article.assistant").last


def chat(page, text, model=None):
    send(page, text, model)
    return last_reply(page)


def edit(turn, text):
    button(turn, "Edit").click()
    for key in ("ControlOrMeta+A", *text, "Enter"):
        turn.page.keyboard.press(key)


def configure(page, **fields):
    button(page, "Settings").click()
    for name, value in fields.items():
        page.locator(f"#settings [name={name}]").fill(value)
    button(page, "Save").click()
    expect(page.locator("#settings")).to_be_hidden()


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return Path(download.value.path())


def test_chat_stop_reload_and_find_the_history(page):
    reply = chat(page, "Hi")
    expect(reply.locator("strong")).to_have_text("there")
    for fact in ("hello", "tokens/s", "of 4,096 tokens of context", "ended by the model"):
        expect(reply.locator(".facts")).to_contain_text(fact)

    send(page, "Go on for ever", "endless")
    expect(page.locator("pre .mi").first).to_have_text("1")
    button(page, "Stop").click()
    expect(last_reply(page)).to_contain_text("stopped by you")

    page.reload()
    expect(page.locator("article .content")).to_contain_text(["Hi", "Hello there!", "Go on for ever", "x = 1"])
    expect(page.get_by_label("Model", exact=True)).to_have_value("endless")
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("link", name="Hi").click()
    expect(page.locator("article")).to_have_count(4)


def test_a_reload_keeps_an_unfinished_reply_and_escape_stops_one(page, context):
    send(page, "Go on for ever", "endless")
    expect(page.locator("#chats a")).to_have_count(1)
    expect(open_tab(context, page.url).locator(".assistant")).to_contain_text("and on")  # so it has been saved
    page.reload()
    expect(last_reply(page)).to_contain_text("unfinished")

    button(page, "Regenerate").click()
    expect(button(page, "Stop")).to_be_visible()
    expect(page.locator(".assistant .content")).to_contain_text("and on")
    page.keyboard.press("Escape")
    expect(last_reply(page)).to_contain_text("stopped by you")


def test_html_stays_text(page):
    reply = chat(page, HOSTILE[1], "hostile")
    expect(reply.get_by_role("link")).to_have_text("a")
    expect(reply.locator(".content")).to_contain_text(HOSTILE[0] + HOSTILE[1])
    expect(page.locator("article :is(script, img), #chats img")).to_have_count(0)
    assert page.evaluate("window.pwned") is None


def test_the_policy_forbids_other_ways_to_write_html(page):
    attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"


def test_rendering_a_long_block_takes_work_in_proportion(page):
    page.evaluate("""async () => {
        window.setTimeout = (resume) => resume();
        const { MarkdownView } = await import("./page/markdown.js");
        const render = async (text) => ((window.total += text.length), { settled: "", open: "", open_text: text });
        const view = new MarkdownView(document.createElement("div"), { render });
        window.total = 0;
        for (let line = 0; line < 20000; line++) {
            view.append("x = 1\\n");
            for (let turn = 0; turn < 8; turn++) await null;
        }
    }""")
    assert 120_000 < page.evaluate("window.total") < 20 * 120_000


def test_thinking_is_folded_away(page):
    reply = chat(page, "Two and two?", "thinker")
    expect(reply.locator(".content")).to_have_text("Four.")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()


def test_warnings_and_errors_stand_under_the_reply(page):
    expect(chat(page, "Hi", "silent").locator(".warning")).to_contain_text("without writing anything")
    expect(chat(page, "x" * 100).locator(".error")).to_contain_text("maximum context length is 64")


def test_settings_continue_and_regenerate(page):
    configure(page, system="Be brief.", temperature="0", max_tokens="1")
    with page.expect_request("**/chat/completions") as sent:
        reply = chat(page, "Hi")
    body = sent.value.post_data_json
    assert (body["messages"][0], body["temperature"]) == ({"role": "system", "content": "Be brief."}, 0)
    expect(reply).to_contain_text("cut at the reply limit")

    with page.expect_request("**/chat/completions") as sent:
        button(reply, "Continue").click()
    assert sent.value.post_data_json["continue_final_message"]
    expect(last_reply(page).locator(".content")).to_have_text("HelloHello")  # a script starts again after a prompt

    configure(page, max_tokens="")
    button(reply, "Regenerate").click()
    expect(page.locator("article .content")).to_have_text(["Hi", "Hello there!"])


def test_a_failed_regeneration_keeps_the_old_reply(page):
    reply = chat(page, "x" * 100)
    page.get_by_label("Model", exact=True).select_option("silent")
    button(reply, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(last_reply(page).locator(".content")).to_have_text("Hello there!")


def test_editing_an_early_question_keeps_the_old_chat(page):
    chat(page, "One")
    chat(page, "Two")
    edit(page.locator("article.user").last, "Three")
    edit(last_reply(page), "*Mine*")
    expect(page.locator("article .content")).to_have_text(["One", "Hello there!", "Three", "Mine"])

    edit(page.locator("article.user").first, "Zero")
    expect(page.locator("article .content")).to_have_text(["Zero", "Hello there!"])
    page.get_by_role("link", name="One", exact=True).click()
    expect(page.locator("article")).to_have_count(4)


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(page, context):
    chat(page, "One")
    other = open_tab(context, page.url)
    expect(other.locator("article")).to_have_count(2)
    chat(other, "Two")
    expect(page.locator("article")).to_have_count(4)

    turn = page.locator("article").last
    button(turn, "Edit").click()
    chat(other, "Three")
    turn.get_by_label("Edited message").fill("Mine")
    button(turn, "Save").click()
    expect(other.locator("#chats a")).to_have_text(["One (copy)", "One"])
    expect(other.locator("article")).to_have_count(6)
    page.reload()
    expect(page.locator("article .content").last).to_have_text("Mine")


def test_a_full_storage_is_reported_and_the_chat_can_be_exported(context, server):
    page = context.new_page()
    context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 100_000})
    page.goto("/")
    chat(page, "Kept")
    refused = random.Random(0).randbytes(300_000).hex(" ", 20)
    configure(page, system=refused)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert f"## System\n\n{refused}" in downloaded(page, "Export").read_text()
    assert refused in downloaded(page, "Export all").read_text()

    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator("article .content")).to_have_text(["Kept", "Hello there!"])


def test_export_delete_and_import_keep_a_chat_of_an_unknown_version(page):
    future = {"version": 99, "id": "future", "turns": ["?"]}
    chat(page, "Hi")
    page.evaluate(PUT_RECORD, future)
    page.reload()
    expect(page.locator("#unreadable")).to_contain_text("can't read: 1")
    export = downloaded(page, "Export all")
    assert future in json.loads(export.read_text())["chats"]

    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Hi").click()
    expect(page.locator("#chats a")).to_have_count(0)
    with page.expect_file_chooser() as chooser:
        button(page, "Import").click()
    chooser.value.set_files(export)
    expect(page.get_by_role("alert")).to_contain_text("imported: 1")
    page.get_by_role("link", name="Hi").click()
    expect(page.locator("article .content")).to_have_text(["Hi", "Hello there!"])

    page.locator("#import-file").set_input_files({"name": "a.json", "mimeType": "text/plain", "buffer": b"[]"})
    expect(page.get_by_role("alert")).to_contain_text("Nothing was imported")


def test_the_picker_shows_a_downloads_progress(context):
    models = {"data": [{"id": "minilm", "kind": "embedding"}, {"id": "big", "state": "downloading", "progress": 0.42}]}
    context.route("**/v1/models", lambda route: route.fulfill(json=models))
    page = open_tab(context, "/")
    expect(page.locator("#model option")).to_have_text(["big"])
    expect(page.locator("#model-state")).to_have_text("downloading 42%")
    models["data"][1]["state"] = "loaded"
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_on_a_phone_nothing_overflows_and_the_chats_are_in_a_drawer(page):
    page.set_viewport_size({"width": 360, "height": 640})
    chat(page, "w" * 200, "hostile")
    assert page.evaluate("[document.documentElement, scroller].every(box => box.scrollWidth <= 360)")
    expect(button(page, "New chat")).to_be_hidden()
    button(page, "Chats").click()
    button(page, "New chat").click()
    expect(button(page, "New chat")).to_be_hidden()


def test_the_page_asks_for_the_key(context, tmp_path):
    with serve(tmp_path, {"hello": MODELS["hello"]}, "--api-key", "open-sesame") as locked:
        page = context.new_page()
        page.goto(locked.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("The server refused that key.")).to_be_visible()
        page.get_by_label("API key").fill("open-sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_value("hello")
        page.reload()
        expect(chat(page, "Hi").locator("strong")).to_have_text("there")
