"""Edits and regenerations add versions, and typed text survives a reload."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    chat_record,
    configure,
    edit,
    last_reply,
    open_record,
    picker,
    prompt,
    reload,
    rename,
    send,
    sent,
    stored_chats,
    texts,
)
from tests.support.server import wait_until

HELLO, WRITTEN = "Hello there!", "Hello **there**!"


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
    wait_until(lambda: "and on" in str(stored_chats(page)))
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


def said(request):
    return [turn["content"] for turn in request["messages"]]


def test_a_failed_regeneration_leaves_the_good_reply_and_the_turns_after_it(page):
    chat(page, "One")
    chat(page, "Two")
    first = page.locator("article.assistant").first
    page.route("**/chat/completions", lambda route: route.abort(), times=2)
    for name in ("Regenerate", "Try again"):
        with sent(page):
            button(first, name).click()
        expect(first.locator(".error")).to_contain_text("No new version was written. The server can't be reached.")
    expect(texts(page)).to_have_text(["One", HELLO, "Two", HELLO])
    expect(first.get_by_label("Versions")).to_be_hidden()
    with sent(page) as request:
        chat(page, "Three")
    assert said(request) == ["One", WRITTEN, "Two", WRITTEN, "Three"]
    expect(page.locator("article .error")).to_have_count(0)


@pytest.mark.parametrize("interrupt", [reload, lambda page: page.keyboard.press("Escape")], ids=["reload", "stop"])
def test_a_regeneration_that_is_interrupted_before_any_text_leaves_no_version(page, interrupt):
    reply = chat(page, "Hi")
    page.route("**/chat/completions", lambda route: None, times=1)
    with sent(page):
        button(reply, "Regenerate").click()
    interrupt(page)
    expect(texts(page)).to_have_text(["Hi", HELLO])
    expect(reply.get_by_label("Versions")).to_be_hidden()


@pytest.mark.parametrize("failed", [{"outcome": {"cause": "error", "error": "Down."}}, {"reasoning": "hmm"}])
def test_a_stored_version_with_no_answer_gives_way_when_the_chat_goes_on(page, failed):
    record = chat_record("Old", ["Hi", "Good"])
    record["messages"].append({"id": 3, "parent": 1, "role": "assistant", "content": "", "shown": True, **failed})
    with sent(open_record(page, record)) as request:
        chat(page, "More")
    assert said(request) == ["Hi", "Good", "More"]


def with_versions(*lines):
    """A chat whose first question has a version for each line of messages. The last line is shown."""
    messages = []
    for line in lines:
        start = len(messages)
        for message in chat_record("", line)["messages"]:
            messages.append(message | {"id": start + message["id"], "parent": message["parent"] and len(messages)})
    return chat_record(lines[-1][0], []) | {"messages": messages}


@pytest.mark.parametrize("other", [["A", "a"], ["A", "a", "A2", "a2"]], ids=["short", "with later turns"])
@pytest.mark.parametrize("is_older", [True, False], ids=["older", "newer"])
def test_deleting_a_version_of_a_question_keeps_the_other_and_the_order(page, other, is_older):
    doomed = ["B", "b", "B2", "b2", "B3", "b3"]
    open_record(page, with_versions(doomed, other) if is_older else with_versions(other, doomed))
    first = page.locator("article").first
    if is_older:
        button(first, "Previous version").click()
    button(question(page), "Edit").click()
    page.keyboard.type(" changed")
    button(first, "Delete").click()
    expect(page.locator("#chats a")).to_have_text("A")
    wait_until(
        lambda: stored_chats(page)[0]["title"] == "A" and len(stored_chats(page)[0]["messages"]) == len(other) + 4
    )

    expect(texts(reload(page))).to_have_text([*other, *doomed[2:]])
    expect(page.locator(".versions:visible")).to_have_count(0)
    expect(question(page).get_by_label("Edited message")).to_have_value("B3 changed")


def test_deleting_a_version_of_a_reply_keeps_the_other_before_the_later_turns(page):
    edit(chat(page, "One"), "Mine")
    chat(page, "Two")
    button(page.locator("article.assistant").first, "Delete").click()
    expect(texts(page)).to_have_text(["One", HELLO, "Two", HELLO])


def test_an_open_edit_outlives_its_deleted_turn(page):
    button(chat(page, "One"), "Edit").click()
    page.get_by_label("Edited message").fill("Half done")
    button(question(page), "Delete").click()
    expect(prompt(page)).to_have_value("Half done")


def test_the_title_follows_the_first_question_until_the_chat_is_renamed(page):
    title, first = page.locator("#chats a"), page.locator("article").first
    chat(page, "Secret")
    chat(page, "Second")
    edit(first, "Edited")
    expect(title).to_have_text("Edited")
    last_reply(page)
    button(first, "Previous version").click()
    expect(title).to_have_text("Secret")
    button(first, "Delete").click()
    expect(title).to_have_text("Edited")
    button(first, "Delete").click()
    expect(page).to_have_title("Second · llamaserve")

    rename(page, "<b>Mine</b>")
    edit(first, "Third")
    last_reply(page)
    expect(reload(page).locator("#chats a")).to_have_text("<b>Mine</b>")
    rename(page, " ")
    expect(title).to_have_text("Third")
    wait_until(lambda: stored_chats(page)[0]["title"] == "Third")
    assert "Secret" not in str(stored_chats(page))


def test_the_version_arrows_stay_in_place(page):
    record = chat_record("Long", ["Before\n" * 40, "So.", "Ask", "Line\n\n" * 60])
    record["messages"].append({"id": 5, "parent": 3, "role": "assistant", "content": "Short"})
    reply = open_record(page, record).locator("article").last
    expect(reply.locator("p").first).to_have_text("Short")
    expect(page.locator("#context")).to_be_visible()  # by when the chat has been laid out
    button(reply, "Previous version").hover()
    place = reply.get_by_label("Versions").bounding_box()
    for name, paragraphs in [("Previous version", 60), ("Next version", 1), ("Previous version", 60)]:
        button(reply, name).click()
        expect(reply.locator(".content p")).to_have_count(paragraphs)
        assert reply.get_by_label("Versions").bounding_box() == pytest.approx(place, abs=1)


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


def test_escape_in_an_edit_stops_the_reply_and_asks_before_it_discards_changes(page):
    page.add_init_script("window.confirm = () => window.agrees")
    chat(reload(page), "One")
    button(question(page), "Edit").click()
    send(page, "Two", "endless")
    expect(texts(page).last).to_contain_text("and on")
    field = page.get_by_label("Edited message")
    field.fill("Changed")
    field.press("Escape")
    expect(last_reply(page)).to_contain_text("stopped by you")
    field.press("Escape")
    expect(field).to_have_value("Changed")
    page.evaluate("window.agrees = true")
    field.press("Escape")
    expect(field).to_have_count(0)
