"""The chat page in a real browser, against the real server."""

import json
import random
import re

from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    chat_record,
    configure,
    downloaded,
    edit,
    last_reply,
    open_record,
    open_tab,
    picker,
    press,
    ready,
    reload,
    send,
    sent,
    store_chats,
    tab_to,
    texts,
    upload,
)
from tests.support.scripts import chatml
from tests.support.server import serve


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
    page.locator("article").first.scroll_into_view_if_needed()  # a reply is rendered when it comes near
    expect(texts(page)).to_contain_text(["Hi", "Hello there!", "Go on for ever", "x = 1"])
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
    markup = "<img src=x onerror='pwned = 1'>"
    reply = chat(page, markup, "hostile")
    expect(reply.get_by_role("link")).to_have_text("a")
    expect(reply.locator(".content")).to_contain_text("<script>window.pwned = 1</script>" + markup)
    expect(page.locator("article :is(script, img), #chats img")).to_have_count(0)
    assert page.evaluate("window.pwned") is None


def test_the_policy_forbids_other_ways_to_write_html(page):
    attempt = "() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }"
    assert page.evaluate(attempt) == "TypeError"


def test_rendering_a_long_block_takes_work_in_proportion(page):
    page.evaluate("""async () => {
        window.setTimeout = (resume) => resume();
        const { MarkdownView } = await import("./page/markdown.js");
        const post = async (_, { text }) => ((window.total += text.length), { settled: "", open: "", open_text: text });
        const view = new MarkdownView(document.createElement("div"), { post });
        view.start();
        window.total = 0;
        for (let line = 0; line < 20000; line++) {
            view.append("x = 1\\n");
            for (let turn = 0; turn < 12; turn++) await null;
        }
    }""")
    assert 120_000 < page.evaluate("window.total") < 20 * 120_000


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
    expect(texts(page)).to_have_text(["Hi", "Hello there!"])


def test_a_full_storage_is_reported_and_the_chat_can_be_exported(context, server):
    page = context.new_page()
    browser = context.new_cdp_session(page)
    browser.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 100_000})
    page.goto("/")
    chat(ready(page), "Kept")
    refused = random.Random(0).randbytes(300_000).hex(" ", 20)
    configure(page, system=refused)
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert f"## System\n\n{refused}" in downloaded(page, "Export").read_text()
    assert refused in downloaded(page, "Export all").read_text()

    expect(texts(open_tab(context, page.url))).to_have_text(["Kept", "Hello there!"])

    # The database's own files may fill so small a quota, so room is made as well.
    browser.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 10**8})
    configure(page, system="Short")
    expect(page.get_by_role("alert")).to_be_empty()


def test_export_delete_and_import_keep_a_chat_of_an_unknown_version(page):
    future = {"version": 99, "id": "future", "turns": ["?"]}
    chat(page, "Hi")
    store_chats(page, [future])
    page.reload()
    expect(page.locator("#unreadable")).to_contain_text("can't read: 1")
    export = downloaded(page, "Export all")
    assert future in json.loads(export.read_text())["chats"]

    button(page, "Delete Hi").click()
    expect(page.locator("#chats a")).to_have_count(0)
    with page.expect_file_chooser() as chooser:
        button(page, "Import").click()
    chooser.value.set_files(export)
    expect(page.get_by_role("alert")).to_contain_text("imported: 1")
    page.get_by_role("link", name="Hi").click()
    expect(texts(page)).to_have_text(["Hi", "Hello there!"])


def test_the_picker_shows_a_downloads_progress(context):
    models = {"data": [{"id": "minilm", "kind": "embedding"}, {"id": "big", "state": "downloading", "progress": 0.42}]}
    context.route("**/v1/models", lambda route: route.fulfill(json=models))
    page = open_tab(context, "/")
    expect(page.locator("#model option")).to_have_text(["big"])
    expect(page.locator("#model-state")).to_have_text("downloading 42%")
    models["data"][1]["state"] = "loaded"
    expect(page.get_by_role("progressbar")).to_be_hidden()


def test_the_page_asks_for_the_key(context, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hello", " **there**", "!")}, "--api-key", "open-sesame") as locked:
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


def test_a_cancelled_key_prompt_comes_back_only_when_the_user_acts(context, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hello")}, "--api-key", "open-sesame") as locked:
        page = context.new_page()
        page.clock.install()
        page.goto(locked.url)
        key = page.locator("#key")
        button(key, "Cancel").click()
        expect(page.get_by_role("alert")).to_contain_text("needs its API key")
        button(page, "Models").click()
        button(key, "Cancel").click()
        expect(page.locator("#library-outage")).to_contain_text("needs its API key")
        page.clock.run_for(10_000)
        button(page, "Close").click()
        with page.expect_file_chooser() as chooser:
            button(page, "Attach files").click()
        chooser.value.set_files(upload("note.txt", b"milk"))
        button(key, "Cancel").click()
        button(page, "Remove note.txt").click()
        send(page, "Hi")
        button(key, "Cancel").click()
        expect(last_reply(page)).to_contain_text("failed")
        page.clock.run_for(10_000)
        expect(page.locator("#context")).to_be_visible()

        button(page, "Enter the key").click()  # which a prompt would cover
        page.get_by_label("API key").fill("open-sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_be_empty()
        button(page, "Try again").click()
        expect(texts(page)).to_have_text(["Hi", "Hello"])


def test_a_reply_that_was_stopped_while_thinking_goes_on(page):
    record = chat_record("Sum", ["Two and two?", ""], "thinker")
    record["messages"][1] |= {"reasoning": "So far", "outcome": {"cause": "stopped"}}
    with sent(open_record(page, record)) as request:
        button(page, "Continue").click()
    assert request["continue_final_message"]
    assert request["messages"][-1] == {"role": "assistant", "content": "", "reasoning_content": "So far"}
    expect(last_reply(page).locator(".content")).to_have_text("Four.")
    expect(page.locator(".assistant .reasoning")).to_have_text(re.compile("So far.*Let me see", re.DOTALL))


def test_what_markdown_would_drop_can_be_read(page):
    lines = [r"C:\Users\me\.ssh", "__init__", "[1]: https://a.test/b"]
    table = "| a | b |\n|---|---|\n| `x|y` | $5% + z$ |"
    open_record(page, chat_record("Marks", ["Hi", "\n\n".join([*lines, table, "```py a.py\n1\n```"])]))
    expect(page.locator(".assistant .content > p")).to_have_text(lines)
    expect(page.locator("td")).to_have_text(["x|y", "5%+z"])
    expect(page.locator(".code header span")).to_have_text("py a.py")


def test_a_reply_that_is_too_much_to_format_is_shown_as_written(page):
    ragged = ("|a" * 250 + "|\n" + "|-" * 250 + "|\n" + "a\n" * 250 + "\n") * 4
    references = f"[a]: http://h/{'x ' * 75_000}\n\n" + "[a] " * 37_500
    open_record(page, chat_record("Ragged", ["Hi", ragged]))
    expect(page.locator("article td")).to_have_count(1_000)
    open_record(page, chat_record("References", ["Hi", references]))
    assert page.locator(".plain").text_content() == references


def test_thinking_is_open_while_it_lasts_and_then_folded_away(page):
    send(page, "Two and two?", "brooder")
    expect(page.locator(".assistant .reasoning")).to_contain_text("hmm")
    expect(page.locator(".assistant .reasoning")).to_be_visible()
    page.keyboard.press("Escape")
    last_reply(page)

    button(page, "New chat").click()
    reply = chat(page, "Two and two?", "thinker")
    expect(reply.locator(".content")).to_have_text("Four.")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Thinking").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()


def test_only_a_model_that_thinks_has_the_switch(page):
    switch = page.get_by_label("Thinking", exact=True)
    picker(page).select_option("thinker")
    expect(switch).to_be_visible()
    switch.select_option(label="Think: off")
    with sent(page) as request:
        reply = chat(page, "Two and two?")
    assert request["enable_thinking"] is False
    expect(reply.locator("details")).to_be_hidden()
    expect(reload(page).get_by_label("Thinking", exact=True)).to_have_value("false")

    picker(page).select_option("hello")
    expect(switch).to_be_hidden()


def test_maths_is_drawn_and_prices_are_not(page):
    edit(chat(page, "Hi"), r"From $5 to $6: \[\frac{a}{b}\]")
    above, below = (page.locator("mfrac mi").nth(place).bounding_box() for place in (0, 1))
    assert above["y"] + above["height"] <= below["y"]
    expect(texts(page).last).to_contain_text("From $5 to $6")


def test_unfenced_code_keeps_its_indentation(page):
    code = "def f():\n    return 1"
    edit(chat(page, code), code)
    expect(page.locator(".assistant .indent")).to_be_attached()
    assert texts(page).all_inner_texts() == [code, code]
    assert f"```\n{code}\n```" in downloaded(page, "Export").read_text()


def test_a_long_chat_renders_only_what_is_scrolled_to(page):
    store_chats(page, [chat_record("Long", [f"*{place}*" for place in range(500)])])
    reload(page).get_by_role("link", name="Long").click()
    expect(page.locator("article em").last).to_be_in_viewport()
    assert page.locator("article em").count() < 50
    page.locator("article").first.scroll_into_view_if_needed()
    expect(page.locator("article em").first).to_have_text("1")


def test_a_picture_can_be_pasted_wherever_the_focus_is(page, context):
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_record(page, chat_record("Look", ["Hi", "Ho"], "seer"))
    page.evaluate("""async () => {
        const canvas = new OffscreenCanvas(8, 8);
        canvas.getContext("2d").fillRect(0, 0, 8, 8);
        await navigator.clipboard.write([new ClipboardItem({ "image/png": await canvas.convertToBlob() })]);
        document.activeElement.blur();
    }""")
    for count, focus in enumerate(["body", "#search", "#open-settings", "article [name=copy]", "#prompt"], start=1):
        page.locator(focus).first.focus()
        press(page, "ControlOrMeta+v")
        expect(page.locator("#tray img[src]")).to_have_count(count)

    button(page.locator("article.user"), "Edit").click()
    press(page, "Tab", "ControlOrMeta+v")
    expect(page.locator(".editor img[src]")).to_have_count(1)
    expect(page.locator("#tray li")).to_have_count(count)


def test_the_keyboard_alone_goes_between_versions_and_chats(page):
    store_chats(page, [chat_record("Older", ["Then", "So."])])
    reload(page)
    press(page, *"Hi", "Enter")
    last_reply(page)
    tab_to(page, "Edit", "Shift+Tab")
    press(page, "Enter", "ControlOrMeta+A", *"Mine", "Enter")
    expect(texts(page)).to_have_text(["Hi", "Mine"])
    tab_to(page, "Previous version", "Shift+Tab")
    press(page, "Enter")
    expect(texts(page)).to_have_text(["Hi", "Hello there!"])
    press(page, "Tab", "Enter")
    expect(texts(page)).to_have_text(["Hi", "Mine"])
    press(page, "ControlOrMeta+k", "Tab", "ArrowDown", "Enter")
    expect(texts(page)).to_have_text(["Then", "So."])


def test_the_keyboard_alone_sets_attaches_and_recovers(page):
    # Well ahead, since a key press does not wait for the listener to take effect.
    page.on("filechooser", lambda chooser: chooser.set_files(upload("a.txt", b"x" * 5000)))
    tab_to(page, "Settings")
    press(page, "Enter", *"Be kind", "Tab", "Enter")
    expect(button(page, "Settings")).to_be_focused()
    tab_to(page, "Attach files")
    press(page, "Enter")
    expect(page.locator("#tray .warning").first).to_contain_text("more than the context")
    tab_to(page, "a.txt", "Shift+Tab")
    press(page, "Enter")
    expect(page.locator("#preview")).to_be_visible()
    press(page, "Escape")
    tab_to(page, "Message")
    with sent(page) as request:
        press(page, *"Hi", "Enter")
    assert request["messages"][0] == {"role": "system", "content": "Be kind"}
    expect(button(last_reply(page), "Edit my message")).to_be_visible()
    tab_to(page, "Edit my message", "Shift+Tab")
    press(page, "Enter", "Shift+Tab", "Enter", "Enter")  # removes the file, and saves
    expect(texts(page)).to_have_text(["Hi", "Hello there!"])
