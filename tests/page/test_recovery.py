"""Every error leaves a way on."""

import json
import random

import httpx
import psutil
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    chat_record,
    configure,
    downloaded,
    last_reply,
    open_record,
    open_tab,
    picker,
    profile,
    prompt,
    reload,
    send,
    sent,
    store_chats,
    stored_chats,
    texts,
    upload,
)
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until, write_catalog

TOO_LONG = "x" * 300


def test_a_message_that_is_too_long_can_be_edited_or_deleted(page):
    reply = chat(page, TOO_LONG, "strict")
    button(reply, "Edit my message").click()
    page.get_by_label("Edited message").fill("Short")
    page.keyboard.press("Enter")
    expect(last_reply(page).locator(".content")).to_have_text("Aye.")

    button(chat(page, TOO_LONG), "Delete my message").click()
    chat(page, "Next")
    expect(texts(page)).to_have_text(["Short", "Aye.", "Next", "Aye."])


@pytest.mark.parametrize(("system", "text"), [("", TOO_LONG), ("s" * 150, "x" * 100)], ids=["alone", "with system"])
def test_a_message_that_is_too_long_by_itself_gets_only_ways_on_that_can_work(page, system, text):
    configure(page, system=system)
    chat(page, "Hi", "small")
    prompt(page).fill(text)
    expect(page.locator("#overflow:visible")).to_contain_text("Shorten it")
    expect(button(page, "Leave out the oldest turns")).to_be_hidden()
    remedies = chat(page, text).locator(".remedies").get_by_role("button")
    wait_until(lambda: "fitsAlone" in str(stored_chats(page)))
    reload(page)
    expect(remedies).to_have_text(["Edit my message", "Delete my message"])
    expect(page.locator("#context")).to_be_visible()
    expect(button(page, "Leave out the oldest turns")).to_be_hidden()

    picker(page).select_option("hello")
    button(page, "Try again").click()
    expect(texts(page).last).to_have_text("Hello there!")


def test_a_chat_goes_on_without_its_oldest_turns_and_keeps_them(page):
    chat(page, TOO_LONG, "strict")
    button(chat(page, "Short"), "Go on without the oldest turns").click()
    expect(last_reply(page).locator(".warning")).to_contain_text("were left out")
    chat(reload(page), "More")
    expect(texts(page)).to_have_text([TOO_LONG, "", "Short", "Aye.", "More", "Aye."])

    button(page, "New chat").click()
    with sent(page) as request:
        chat(page, "Fresh")
    assert "overflow" not in request


@pytest.mark.parametrize(("overflow", "status"), [("trim", 200), ("error", 400), (None, 400)])
def test_a_request_chooses_whether_its_oldest_turns_are_left_out(server, overflow, status):
    turns = [("user", TOO_LONG), ("assistant", "Aye."), ("user", "Short")]
    messages = [{"role": role, "content": content} for role, content in turns]
    body = {"model": "strict", "messages": messages, "overflow": overflow}
    reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120)
    assert (reply.status_code, "The request asks for this" in reply.text) == (status, status == 200)
    counted = httpx.post(f"{server.url}/v1/chat/completions/input_tokens", json=body, timeout=120)
    assert counted.json()["input_tokens"] > len(TOO_LONG)  # the meter needs the whole


def test_the_meter_counts_the_next_prompt_and_warns_before_it_is_sent(page, server):
    chat(page, "x" * 100, "strict")
    prompt(page).fill("Again")
    turns = [("user", "x" * 100), ("assistant", "Aye."), ("user", "Again")]
    messages = [{"role": role, "content": content} for role, content in turns]
    tokens = server.openai.chat.completions.create(model="strict", messages=messages).usage.prompt_tokens
    expect(page.locator("#context")).to_have_text(f"{tokens} of 256 tokens")

    prompt(page).fill(TOO_LONG)
    expect(page.locator("#overflow")).to_contain_text("This message is too long")
    prompt(page).fill("y" * 150)
    button(page, "Leave out the oldest turns").click()
    expect(chat(page, "y" * 150).locator(".content")).to_have_text("Aye.")


def test_stop_works_while_the_server_is_frozen(page, server):
    send(page, "Go on", "endless")
    expect(texts(page).last).to_contain_text("and on")
    front = psutil.Process(server.process.pid)
    front.suspend()
    try:
        button(page, "Stop").click()
        expect(last_reply(page)).to_contain_text("stopped by you")
        send(page, "And before any answer")
        page.keyboard.press("Escape")
        expect(last_reply(page)).to_contain_text("stopped by you")
    finally:
        front.resume()


def test_after_an_outage_the_banner_goes_and_raw_replies_are_rendered(browser, tmp_path):
    models = {"hello": chatml("Hello")}
    with serve(tmp_path, models) as first, profile(browser, first.url) as context:
        page = open_tab(context)
        store_chats(page, [chat_record("Old", ["Hi", "**Bold**"])])
        reload(page)
        first.process.kill()
        first.process.wait()
        page.get_by_role("link", name="Old").click()
        expect(page.get_by_role("alert")).to_contain_text("can't be reached")
        expect(chat(page, "Anyone?").locator(".error")).to_contain_text("can't be reached")
        expect(texts(page).nth(1)).to_have_text("**Bold**")

        with serve(tmp_path, models, "--port", first.url.rpartition(":")[2]):
            expect(page.get_by_role("alert")).to_be_empty()
            expect(page.locator("article strong")).to_have_text("Bold")
            button(page, "Try again").click()
            expect(texts(page).last).to_have_text("Hello")


def test_a_chat_whose_model_is_gone_says_so_and_keeps_the_draft(browser, tmp_path):
    with (
        serve(tmp_path, {"a": chatml("From a"), "b": chatml("From b")}) as server,
        profile(browser, server.url) as context,
    ):
        page = open_tab(context)
        chat(page, "Hi", "b")
        write_catalog(tmp_path, {"a": tmp_path / "a.gguf"})
        expect(reload(page).get_by_role("alert")).to_contain_text("b, is no longer on the server")
        send(page, "Still there?")
        expect(page.locator("#obstacle")).to_contain_text("Choose another")
        expect(texts(page)).to_have_count(2)

        picker(page).select_option("a")
        expect(page.get_by_role("alert")).to_be_empty()
        prompt(page).press("Enter")
        expect(texts(page)).to_have_text(["Hi", "From b", "Still there?", "From a"])


def test_saving_and_importing_work_after_the_sites_data_is_cleared(page, context, server):
    chat(page, "Exported")
    export = downloaded(page, "Export all")
    button(page, "New chat").click()
    chat(page, "Open")
    clearing = {"origin": server.url, "storageTypes": "all"}
    context.new_cdp_session(page).send("Storage.clearDataForOrigin", clearing)

    chat(page, "Later")
    page.locator("#import-file").set_input_files(export)
    expect(page.get_by_role("alert")).to_contain_text("Chats imported: 1.")
    expect(reload(page).locator("#chats a")).to_have_text(["Open", "Exported"])
    expect(texts(page)).to_have_count(4)


def imported(page, data):
    page.locator("#import-file").set_input_files(upload("chats.json", data))
    expect(page.locator("#import-file")).to_have_value("")
    return page.get_by_role("alert")


def export_of(*records):
    return json.dumps({"format": "llamaserve-chats", "version": 2, "chats": records}, indent=1, ensure_ascii=False)


def test_importing_twice_adds_nothing_twice(page):
    first = export_of(chat_record("A", ["Hi", "Ho"]), {"version": 99}).encode()
    other = export_of(chat_record("A", ["Another", "one"])).encode()
    expect(imported(page, first)).to_contain_text("imported: 2.")
    page.get_by_role("link", name="A").click()
    chat(page, "Gone on since")
    expect(imported(page, first)).to_contain_text("imported: 0. Already here: 2.")
    for count in (1, 0):
        expect(imported(page, other)).to_contain_text(f"imported: {count}.")
    expect(page.locator("#chats a")).to_have_text(["A", "A (imported)"])


def test_a_chat_whose_settings_or_title_differ_is_imported(page):
    record = chat_record("A", ["Hi", "Ho"]) | {"sampling": {"seed": 1, "top_k": 2}}
    changes = [{}, {"sampling": {"seed": 2}}, {"thinking": False}, {"trims": True}, {"model": "strict"}, {"title": "B"}]
    export = export_of(*(record | change for change in changes)).encode()
    expect(imported(page, export)).to_contain_text("imported: 6.")
    expect(imported(page, export)).to_contain_text("imported: 0.")
    reordered = export_of(record | {"sampling": {"top_k": 2, "seed": 1}}).encode()
    expect(imported(page, reordered)).to_contain_text("imported: 0. Already here: 1.")


def test_no_turn_of_a_markdown_export_swallows_the_next(page):
    cut = ["```py\nx =", "~~~~\n~~~", "1. So:\n   ```\n   x", "- ```\n  x\n  ```", "> ```\n> x", "<!-- a", "```\n<b>"]
    starts = ["", "", "", "  ", "   ", "    ", "- ", "1. ", "> ", "  - "]
    ends = ["```", "````", "~~~", "```py", "``` a`", "x", "x", "", "<pre>", "<div>", "* * *"]
    choose = random.Random(0).choice
    mixed = ["\n".join(choose(starts) + choose(ends) for _ in range(3)) for _ in range(300)]
    turns = [text for reply in (*cut, *mixed) for text in ("Next", f"So\n\n{reply}")]
    export = downloaded(open_record(page, chat_record("Cut", [*cut, "End", *turns, "End"])), "Export").read_text()
    tokens = MarkdownIt().parse(export)
    assert [token.content for token in tokens if token.type != "inline" and "## " in token.content] == []
    assert sum(token.type == "heading_open" and token.tag == "h2" for token in tokens) == export.count("\n## ")
    assert "```py\nx =\n```\n" in export
    assert "```\n<b>\n```\n" in export


def test_an_export_is_read_as_an_editor_saves_it(page):
    for encoding in ("utf-8-sig", "utf-16"):
        data = export_of(chat_record(f"é {encoding}", ["Hi", "Ho"])).replace("\n", "\r\n").encode(encoding)
        imported(page, data)
        expect(page.get_by_role("link", name=f"é {encoding}")).to_be_visible()


def test_a_wrong_file_gets_a_plain_message(page):
    for data, cause in [
        (b"\x89PNG", "It is not an export from this page."),
        (b"[]", "It is not an export from this page."),
        (export_of(chat_record("A", ["Hi"])).encode()[:-9], "It is damaged or cut short."),
        (b'{"format": "llamaserve-chats", "version": 3}', "It comes from a later llamaserve."),
    ]:
        expect(imported(page, data)).to_contain_text(f"Nothing was imported from chats.json. {cause}")


@pytest.mark.parametrize("damage", [{"parent": 2}, {"id": "1"}, {"attachments": [None]}])
def test_a_damaged_chat_is_set_aside(page, damage):
    record = chat_record("A", ["Hi", "Ho"])
    record["messages"][0] |= damage
    imported(page, export_of(record).encode())
    expect(page.locator("#unreadable")).to_contain_text("can't read: 1")
