"""The system's Chromium, driven by Playwright, and the steps that a user takes on the chat page."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PATIENCE = 30_000  # milliseconds
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
# A scripted model that never ends writes thousands of words a second. Laying those out would keep a slow machine's
# browser from answering, so each chunk's repeats are cut to two, which is the pace of a real model.
THIN_OUT_REPEATS = """{
    const realFetch = fetch;
    window.fetch = async (path, options) => {
        const response = await realFetch(path, options);
        if (!response.ok || !path.endsWith("chat/completions")) return response;
        const transform = (text, stream) => stream.enqueue(text.replace(/(and on |hmm )\\1+/g, "$1$1"));
        const text = response.body.pipeThrough(new TextDecoderStream()).pipeThrough(new TransformStream({ transform }));
        return new Response(text.pipeThrough(new TextEncoderStream()));
    };
}"""

expect.set_options(timeout=PATIENCE)


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@contextmanager
def profile(browser, url, **options):
    """A fresh profile, in which no script may fail, break the policy or ask another server for anything."""
    faults = []
    with browser.new_context(base_url=url, **options) as context:
        context.set_default_timeout(PATIENCE)
        context.add_init_script(THIN_OUT_REPEATS)
        context.on("weberror", lambda failure: faults.append(failure.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        context.on("request", lambda request: "://127.0.0.1:" in request.url or faults.append(request.url))
        context.on("dialog", lambda dialog: dialog.accept())
        yield context
    assert faults == []


def open_tab(context, url="/"):
    page = context.new_page()
    page.goto(url)
    return ready(page)


def reload(page):
    page.reload()
    return ready(page)


def ready(page):
    expect(prompt(page)).to_be_editable()
    expect(picker(page)).not_to_have_value("")
    return page


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def prompt(page):
    return page.get_by_label("Message", exact=True)


def picker(page):
    return page.get_by_label("Model", exact=True)


def texts(page):
    return page.locator("article .content")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def tab_to(page, name, key="Tab"):
    for _ in range(40):
        press(page, key)
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
            return
    raise AssertionError(f"{key} does not reach {name}")


def send(page, text, model=None):
    if model:
        picker(page).select_option(model)
    prompt(page).fill(text)
    page.keyboard.press("Enter")


def last_reply(page):
    expect(button(page, "Send")).to_be_visible()
    return page.locator("article.assistant").last


def chat(page, text, model=None):
    send(page, text, model)
    return last_reply(page)


def edit(turn, text):
    button(turn, "Edit").click()
    turn.get_by_label("Edited message").fill(text)
    turn.page.keyboard.press("Enter")


def configure(page, **fields):
    button(page, "Settings").click()
    for name, value in fields.items():
        page.locator(f"#settings [name={name}]").fill(value)
    button(page, "Save").click()
    expect(page.locator("#settings")).to_be_hidden()


def rename(page, title):
    page.locator("#chats [aria-current]").hover()
    page.locator("#chats li:has([aria-current])").get_by_role("button", name="Rename").click()
    page.get_by_label("Title", exact=True).fill(title)
    page.keyboard.press("Enter")


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return Path(download.value.path())


def upload(name, data, media_type="application/octet-stream"):
    return {"name": name, "mimeType": media_type, "buffer": data}


@contextmanager
def sent(page):
    """Yields a dict that gets the body of the chat request made inside."""
    body = {}
    with page.expect_request("**/chat/completions") as request:
        yield body
    body.update(request.value.post_data_json)


def stored_chats(page):
    return page.evaluate("""async () => {
        const { Database } = await import("./page/database.js");
        return new Database("llamaserve", "chats").transact("readonly", (store) => store.getAll());
    }""")


def store_chats(page, records):
    script = """async (records) => {
        const { Database } = await import("./page/database.js");
        await new Database("llamaserve", "chats").transact("readwrite", (store) => {
            JSON.parse(records).forEach((record) => store.put(record));
        });
    }"""
    page.evaluate(script, json.dumps(records))


def open_record(page, record):
    store_chats(page, [record])
    reload(page).get_by_role("link", name=record["title"], exact=True).click()
    return page


def chat_record(name, messages, model="hello"):
    turns = [
        {"id": place + 1, "parent": place, "role": "assistant" if place % 2 else "user", "content": text}
        for place, text in enumerate(messages)
    ]
    settings = {"model": model, "system": "", "sampling": {}, "thinking": None, "trims": False}
    return {"version": 2, "id": name, "revision": 1, "updated": 1, "title": name, **settings, "messages": turns}
