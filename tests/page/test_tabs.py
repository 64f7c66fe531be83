"""Two tabs follow each other, and neither loses what the other has typed."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    chat_record,
    open_record,
    open_tab,
    prompt,
    reload,
    send,
    sent,
    stored_chats,
    texts,
    upload,
)
from tests.support.server import wait_until

STORED_FILES = """async () => {
    const { Database } = await import("./page/database.js");
    return new Database("llamaserve-attachments", "attachments").transact("readonly", (store) => store.count());
}"""


def attach(page):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach files").click()
    chooser.value.set_files(upload("note.txt", b"milk"))
    expect(page.locator("#tray")).to_contain_text("tokens")


def wait_until_shared(page, text):
    """A tab learns of another's draft a moment after that is stored."""
    page.wait_for_function("(text) => JSON.stringify(localStorage).includes(text)", arg=text, polling=50)


def second_tab(page, text):
    """Opens a tab that starts from the first one's draft, which has `text`."""
    other = page.context.new_page()
    other.goto("/health")
    wait_until_shared(other, text)
    other.goto(page.url)
    expect(prompt(other)).to_be_editable()
    return other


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
    expect(texts(page).last).to_have_text("Mine")


def test_a_sent_draft_is_gone_and_the_other_tabs_outlives_its_tab(page, context):
    prompt(page).fill("Mine")
    other = second_tab(page, "Mine")
    expect(prompt(other)).to_have_value("Mine")
    chat(other, "Theirs")
    button(other, "New chat").click()
    expect(prompt(reload(other))).to_have_value("")
    expect(prompt(reload(page))).to_have_value("Mine")

    wait_until_shared(other, "Mine")
    page.close()
    expect(prompt(open_tab(context))).to_have_value("Mine")


def test_the_drafts_of_two_closed_tabs_are_both_found(page, context):
    other = open_tab(context, open_record(page, chat_record("A", ["Hi", "Ho"])).url)
    prompt(other).fill("Theirs")
    attach(other)
    expect(page.locator("#other-draft")).to_contain_text("Theirs note.txt")
    prompt(page).fill("Mine")
    expect(other.locator("#other-draft")).to_contain_text("Mine")
    last = open_tab(context, "/#A")
    for tab in (page, other):
        tab.close()

    expect(prompt(last)).to_have_value("Mine")
    button(last, "Add it here").click()
    expect(last.locator("#tray")).to_contain_text("tokens")
    with sent(last) as request:
        last.keyboard.press("Enter")
    file, text = (part["text"] for part in request["messages"][-1]["content"])
    assert ("milk" in file, text) == (True, "Mine\n\nTheirs")
    last.wait_for_function("() => !JSON.stringify(localStorage).includes('Theirs')", polling=50)


@pytest.mark.parametrize("is_removed_by_writer", [True, False])
def test_removing_an_attachment_in_one_tab_leaves_it_in_the_other(page, is_removed_by_writer):
    attach(page)
    other = second_tab(page, "note.txt")
    expect(other.locator("#tray")).to_contain_text("tokens")
    remover, keeper = (page, other) if is_removed_by_writer else (other, page)
    button(remover, "Remove note.txt").click()
    chat(remover, "Without")  # which is stored after the removal
    wait_until(lambda: keeper.evaluate(STORED_FILES) == 1)
    expect(reload(keeper).locator("#tray")).to_contain_text("tokens")
    with sent(keeper) as request:
        chat(keeper, "")
    assert "milk" in request["messages"][0]["content"][0]["text"]


def test_a_chat_that_one_tab_deletes_closes_in_the_other_which_keeps_what_was_typed(page, context):
    other = open_tab(context, open_record(page, chat_record("A", ["Hi", "Ho"])).url)
    button(page.locator("article.user"), "Edit").click()
    page.keyboard.type(" again")
    prompt(page).fill("Unsent")
    attach(page)
    button(other, "Delete A").click()

    expect(page.get_by_role("alert")).to_contain_text('"A" was deleted in another tab.')
    expect(texts(page)).to_have_count(0)
    expect(prompt(reload(page))).to_have_value("Unsent\n\nHi again")
    button(page, "note.txt").click()
    expect(page.locator("#preview pre")).to_have_text("milk")
    assert stored_chats(page) == []


def test_a_running_reply_stops_when_another_tab_deletes_its_chat(page, context):
    page.route("**/chat/completions", lambda route: None)
    send(page, "Go on")
    button(open_tab(context), "Delete Go on").click()
    expect(texts(page)).to_have_count(0)
    page.unroute("**/chat/completions")
    chat(page, "Next")
    assert [record["title"] for record in stored_chats(page)] == ["Next"]
