import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    PHONE,
    button,
    chat_record,
    last_reply,
    picker,
    profile,
    prompt,
    store_chats,
    texts,
)


@pytest.fixture
def context(browser, server):
    with profile(browser, server.url, **PHONE) as context:
        yield context


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def tap_send(page, text, model):
    picker(page).select_option(model)
    prompt(page).fill(text)
    button(page, "Send").tap()


def test_nothing_overflows_and_the_chats_are_in_a_drawer(page):
    tap_send(page, "w" * 200, "hostile")
    expect(last_reply(page).get_by_role("link")).to_be_visible()
    assert page.evaluate("[document.documentElement, scroller].every(box => box.scrollWidth <= 360)")
    expect(button(page, "New chat")).to_be_hidden()
    button(page, "Chats").tap()
    button(page, "New chat").tap()
    expect(button(page, "New chat")).to_be_hidden()


def test_the_tap_that_closes_the_drawer_does_not_send(page):
    prompt(page).fill("Not yet")
    spot = middle(button(page, "Send"))
    button(page, "Chats").tap()
    page.touchscreen.tap(*spot)
    expect(button(page, "New chat")).to_be_hidden()
    expect(prompt(page)).to_have_value("Not yet")


def test_a_double_tap_on_send_does_not_stop_the_reply(page):
    picker(page).select_option("endless")
    prompt(page).fill("Go on")
    touch = page.context.new_cdp_session(page)
    x, y = middle(button(page, "Send"))
    start = page.evaluate("Date.now()") / 1000
    for delay, kind in enumerate(["touchStart", "touchEnd"] * 2):  # timed here, so a busy machine changes nothing
        points = [{"x": x, "y": y}] * (kind == "touchStart")
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points, "timestamp": start + delay * 0.06})
    expect(texts(page).last).to_contain_text("and on and on")
    expect(button(page, "Stop")).to_be_visible()


def test_escape_closes_the_drawer_and_leaves_the_reply_running(page):
    tap_send(page, "Go on", "endless")
    button(page, "Chats").tap()
    page.keyboard.press("Escape")
    expect(button(page, "New chat")).to_be_hidden()
    expect(button(page, "Chats")).to_be_focused()
    expect(texts(page).last).to_contain_text("and on and on")
    expect(button(page, "Stop")).to_be_visible()


def test_copy_stands_above_the_code(page):
    store_chats(page, [chat_record("Code", ["Hi", f"```\n{'wide ' * 40}\n```"])])
    page.goto("/health")
    page.goto("/#Code")
    copy = button(page.locator(".code"), "Copy").bounding_box()
    assert copy["y"] + copy["height"] <= page.locator(".code pre").bounding_box()["y"]
