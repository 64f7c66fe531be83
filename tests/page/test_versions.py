"""Edits and regenerations add versions, and typed text survives a reload."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    configure,
    edit,
    last_reply,
    open_tab,
    picker,
    prompt,
    reload,
    send,
    sent,
    texts,
)

HELLO = "Hello there!"


def question(page):
    return page.locator("article.user").last


@pytest.mark.parametrize(("model", "ending"), [("endless", "stopped by you"), ("silent", "failed")])
def test_the_old_answer_stays_with_the_old_question(page, model, ending):
    chat(page, "Old")
    picker(page).select_option(model)
    edit(question(page), "New " * 30)
    if model == "endless":
        button(page, "Stop").click()
    expect(last_reply(page)).to_contain_text(ending)

    expect(texts(reload(page)).first).to_have_text("New " * 30)  # so a refused edit is kept too
    expect(texts(page).last).not_to_contain_text("Hello")
    button(question(page), "Previous version").click()
    expect(texts(page)).to_have_text(["Old", HELLO])


@pytest.mark.parametrize("interrupt", [reload, lambda page: page.keyboard.press("Escape")], ids=["reload", "stop"])
def test_a_finished_reply_outlives_a_regeneration(page, interrupt):
    reply = chat(page, "Hi")
    picker(page).select_option("endless")
    button(reply, "Regenerate").click()
    expect(reply).to_contain_text("and on")
    interrupt(page)
    expect(last_reply(page).get_by_label("Versions")).to_contain_text("2 / 2")
    button(reply, "Previous version").click()
    expect(texts(page)).to_have_text(["Hi", HELLO])


def test_each_version_has_its_own_later_turns(page):
    chat(page, "One")
    edit(chat(page, "Two"), "*Mine*")
    edit(page.locator("article.user").first, "Zero")
    last_reply(page)
    with sent(page) as request:
        chat(page, "Half")
    assert [turn["content"] for turn in request["messages"]] == ["Zero", "Hello **there**!", "Half"]

    button(page.locator("article").first, "Previous version").click()
    expect(texts(page)).to_have_text(["One", HELLO, "Two", "Mine"])
    expect(page.locator("#chats a")).to_have_count(1)


def test_failed_tries_leave_one_version(page):
    reply = chat(page, "x" * 100)
    picker(page).select_option("silent")
    for name in ("Regenerate", "Try again"):
        with sent(page):
            button(reply, name).click()
        expect(last_reply(page).locator(".error")).to_contain_text("maximum context length")
    expect(reply.get_by_label("Versions")).to_contain_text("2 / 2")


def test_a_template_that_wants_alternating_roles_takes_failed_and_deleted_turns(page):
    picker(page).select_option("strict")
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    expect(chat(page, "One")).to_contain_text("failed")
    for text in ("Two", "Three"):
        expect(chat(page, text).locator(".content")).to_have_text("Aye.")
    button(page.locator("article.assistant").nth(1), "Delete").click()
    expect(chat(page, "Four").locator(".content")).to_have_text("Aye.")
    button(page.locator("article.user").nth(2), "Delete").click()
    with sent(page) as request:
        chat(page, "Five")
    expect(texts(page)).to_have_text(["One", "", "Two", "", "Four", "Aye.", "Five", "Aye."])
    assert [turn["content"] for turn in request["messages"]] == ["One", "Two", "Four", "Aye.", "Five"]


def test_each_chat_keeps_its_draft_and_open_edit_through_a_reload(page):
    chat(page, "Sent")
    prompt(page).fill("For the first")
    button(question(page), "Edit").click()
    page.keyboard.type(", changed")
    button(page, "New chat").click()
    expect(prompt(page)).to_have_value("")
    prompt(page).fill("For the second")

    expect(prompt(reload(page))).to_have_value("For the second")
    page.get_by_role("link", name="Sent").click()
    expect(prompt(page)).to_have_value("For the first")
    expect(page.get_by_label("Edited message")).to_have_value("Sent, changed")
    button(page, "Save").click()
    last_reply(page)
    expect(texts(reload(page))).to_have_text(["Sent, changed", HELLO])
    expect(page.get_by_label("Edited message")).to_have_count(0)


def test_a_sent_draft_is_gone_and_two_tabs_keep_their_own(page, context):
    prompt(page).fill("Mine")
    other = open_tab(context)
    expect(prompt(other)).to_have_value("Mine")
    chat(other, "Theirs")
    button(other, "New chat").click()
    expect(prompt(reload(other))).to_have_value("")
    expect(prompt(reload(page))).to_have_value("Mine")


def test_a_new_chats_settings_survive_a_reload_even_while_they_are_typed(page):
    picker(page).select_option("thinker")
    configure(page, temperature="0.5")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    expect(reload(page).get_by_label("System prompt")).to_have_value("Be brief.")
    button(page, "Save").click()
    with sent(reload(page)) as request:
        chat(page, "Hi")
    assert (request["model"], request["temperature"]) == ("thinker", 0.5)
    assert request["messages"][0]["content"] == "Be brief."


def test_an_edit_stands_still_and_waits_for_a_running_reply(page):
    chat(page, "One")
    button(question(page), "Edit").click()
    page.get_by_label("Edited message").fill("Changed")
    send(page, "Two\n" * 40, "endless")  # so the chat is taller than the window
    expect(texts(page).last).to_contain_text("and on")
    place, height = page.locator(".editor").bounding_box(), page.evaluate("scroller.scrollHeight")
    page.wait_for_function("(height) => scroller.scrollHeight > height + 100", arg=height)
    assert page.locator(".editor").bounding_box() == place

    button(page, "Save").click()
    expect(page.get_by_text("Stop the reply before you save the edit.")).to_be_visible()
    expect(page.get_by_label("Edited message")).to_have_value("Changed")
