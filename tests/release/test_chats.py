"""Chats in the browser, with their drafts and attachments, and their export. Samples named `-2` have version 2."""

import json

import pytest
from playwright.sync_api import expect

from tests.release.stored import SAMPLES, shown_chats
from tests.support.browser import (
    button,
    chat,
    chromium,
    downloaded,
    edit,
    last_reply,
    prompt,
    reload,
    stored_chats,
    texts,
)
from tests.support.scripts import chatml
from tests.support.server import serve

RELEASED = json.loads((SAMPLES / "chats.json").read_bytes())
PUT_BACK = """({ records, localStorage: items }) => new Promise(done => {
    Object.assign(localStorage, items);
    const request = indexedDB.open("llamaserve");
    request.onupgradeneeded = () => {
        const chats = request.result.createObjectStore("chats", { keyPath: "id" });
        records.forEach((record) => chats.put(record));
    };
    request.onsuccess = () => done(request.result.close());
})"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    with (
        serve(tmp_path, {"hello": chatml("Hi"), "thinker": chatml("Hm")}) as server,
        browser.new_context(base_url=server.url) as context,
    ):
        yield context.new_page()


def assert_all_is_shown(page):
    expect(page.locator("#chats a")).to_have_count(len(RELEASED["shown"]), timeout=30_000)
    expect(page.get_by_label("Model", exact=True)).not_to_have_value("", timeout=30_000)
    assert shown_chats(page) == RELEASED["shown"]


def open_released_chats(page):
    page.goto("/health")  # the page's own origin, before the page has made its database
    page.evaluate(PUT_BACK, RELEASED)
    page.goto("/")


def test_stored_chats_open(page):
    open_released_chats(page)
    assert_all_is_shown(page)
    expect(page.get_by_label("Theme")).to_have_value("dark")


def test_an_export_is_imported(page):
    page.goto("/")
    page.locator("#import-file").set_input_files(SAMPLES / "chats-export.json")
    assert_all_is_shown(page)


def test_a_stored_chat_takes_versions_and_keeps_its_old_turns(page):
    open_released_chats(page)
    page.get_by_role("link", name="2 + 2?", exact=True).click()
    edit(page.locator("article.user"), "3 + 3?")
    last_reply(page)
    chat(page, "Sure?")
    expect(texts(reload(page))).to_have_text(["3 + 3?", "Hm", "Sure?", "Hm"])
    button(page, "Previous version").click()
    assert_all_is_shown(page)
    untouched, changed = stored_chats(page)
    assert (untouched, changed["version"]) == (RELEASED["records"][0], 2)


def test_an_export_of_the_stored_chats_adds_nothing_to_them(page):
    open_released_chats(page)
    assert_all_is_shown(page)
    for export in (SAMPLES / "chats-export.json", downloaded(page, "Export all")):
        reload(page).locator("#import-file").set_input_files(export)
        expect(page.locator("#banners")).to_contain_text("Chats imported: 0. Already here: 2.")


def assert_the_chat_of_version_2_is_whole(page):
    page.get_by_role("link", name="Read this", exact=True).click()
    expect(texts(page)).to_have_text(["Read this", "Hi"])
    exported = json.loads(downloaded(page, "Export all").read_bytes())
    assert list(exported["attachments"].values()) == ["Café"]


def test_a_stored_chat_of_version_2_opens_with_its_attachment_and_its_unsent_text(browser, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hi")}) as server:
        storage = json.loads((SAMPLES / "chats-2.json").read_bytes()) | {"origin": server.url}
        with browser.new_context(storage_state={"cookies": [], "origins": [storage]}) as context:
            page = context.new_page()
            page.goto(server.url)
            assert_the_chat_of_version_2_is_whole(page)
            expect(prompt(page)).to_have_value("Not sent yet")

            prompt(page).fill("Changed since")
            other = context.new_page()
            other.goto(page.url)
            expect(prompt(other)).to_have_value("Changed since")
            assert "Not sent yet" not in other.evaluate("JSON.stringify(localStorage)")


def test_a_tabs_own_draft_of_version_1_opens_beside_another_tabs(browser, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hi")}) as server:
        storage = json.loads((SAMPLES / "chats-2.json").read_bytes()) | {"origin": server.url}
        name, shared = storage["localStorage"][1].values()
        files = storage["indexedDB"][0]["stores"][0]["records"][0]["value"]["messages"][0]["attachments"]
        typed = {
            "message": {"content": "Mine", "attachments": files},
            "edits": {2: {"content": "Ho", "attachments": []}},
        }
        with browser.new_context(storage_state={"cookies": [], "origins": [storage]}) as context:
            page = context.new_page()
            page.goto(f"{server.url}/health")
            page.evaluate("(item) => sessionStorage.setItem(...item)", [name, json.dumps(json.loads(shared) | typed)])
            page.goto(f"{server.url}/#{name.rpartition('.')[2]}")
            button(page, "Add it here").click()
            expect(prompt(page)).to_have_value("Mine\n\nNot sent yet")
            expect(page.get_by_label("Edited message")).to_have_value("Ho")
            button(page.locator("#tray"), "notes.txt").click()
            expect(page.locator("#preview pre")).to_have_text("Café")


def test_the_drafts_of_version_2_open(browser, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hi")}) as server:
        drafts = {"localStorage": json.loads((SAMPLES / "drafts-2.json").read_bytes()), "origin": server.url}
        storage = json.loads((SAMPLES / "chats-2.json").read_bytes()) | drafts
        with browser.new_context(storage_state={"cookies": [], "origins": [storage]}) as context:
            page = context.new_page()
            page.goto(server.url)
            page.get_by_role("link", name="Read this").click()
            button(page, "Add it here").click()
            expect(prompt(page)).to_have_value("In another\n\nIn one tab")


def test_an_export_of_version_2_is_imported(page):
    page.goto("/")
    page.locator("#import-file").set_input_files(SAMPLES / "chats-export-2.json")
    assert_the_chat_of_version_2_is_whole(page)
