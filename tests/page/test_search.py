"""Search opens a chat as it was left, and only offers what is in a hidden version."""

from playwright.sync_api import expect

from tests.support.browser import (
    button,
    chat,
    chat_record,
    edit,
    last_reply,
    open_record,
    press,
    reload,
    sent,
    store_chats,
    texts,
)

MARKED = """() => {
    const [range] = CSS.highlights.get("hit") ?? [];
    const [box, view] = [range?.getBoundingClientRect(), scroller.getBoundingClientRect()];
    return box?.height && box.top >= view.top && box.bottom <= view.bottom && String(range);
}"""


def search(page, query):
    page.get_by_label("Search chats").fill(query)
    return page.locator("#chats")


def test_a_word_in_both_versions_opens_the_chat_as_it_was_left(page):
    open_record(page, chat_record("Soup", ["Old leeks", "No."]))
    edit(page.locator("article.user"), "New leeks")
    last_reply(page)
    chat(page, "Later\n" * 60)
    button(page, "New chat").click()

    search(page, "leeks").get_by_role("link", name="New leeks").click()
    expect(texts(page).first).to_have_text("New leeks")
    expect(texts(page).first).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_contain_text("A version that is not shown has: Old leeks")
    with sent(reload(page)) as request:
        chat(page, "More")
    assert [turn["content"].split()[0] for turn in request["messages"]] == ["New", "Hello", "Later", "Hello", "More"]


def test_a_hit_in_a_hidden_version_is_offered(page):
    store_chats(page, [chat_record("Trains", ["When?", "At noon."])])
    open_record(page, chat_record("Soup", ["Leeks?", "Yes (raw)."]))
    edit(page.locator("article.user"), "Onions?")
    last_reply(page)
    page.get_by_role("link", name="Trains").click()

    expect(search(page, "(RAW soup").locator("mark")).to_have_text(["(raw"])
    page.locator("#chats a").click()
    expect(texts(page)).to_have_text(["Onions?", "Hello there!"])
    button(page, "Show that version").click()
    expect(texts(page)).to_have_text(["Leeks?", "Yes (raw)."])
    search(page, "leeks noon")
    expect(page.get_by_text("No chat has all of these words.")).to_be_visible()


def test_the_page_scrolls_to_the_word_within_a_long_reply(page):
    filler = "Some *words*.\n\n" * 80
    store_chats(
        page, [chat_record("Long", ["Hi", filler, "Hi", f"{filler}A **Crème** here.\n\n{filler}", "Hi", filler])]
    )
    search(reload(page), "creme")
    press(page, "Enter")
    expect(page.locator("article strong")).to_be_in_viewport()
    assert page.wait_for_function(MARKED).json_value() == "Crème"


def test_search_ignores_accents_and_case_both_ways(page):
    store_chats(page, [chat_record("Words", ["İzmir ﬁne Café cafe\u0301s Straße Łódź ΟΔΌΣ naive 한국어 it’s", "So."])])
    reload(page)
    found = {"CAFE": "Café", "cafés": "cafe\u0301s", "strasse": "Straße", "lodz": "Łódź", "οδος": "ΟΔΌΣ"}
    for query, word in (found | {"naïve": "naive", "izmir": "İzmir", "fine": "ﬁne", "국어": "국어"}).items():
        search(page, query)
        press(page, "ArrowDown")
        expect(page.locator("#chats mark")).to_have_text(word)


def test_enter_opens_the_first_hit_and_the_arrows_go_through_them(page):
    store_chats(page, [chat_record(name, [text, "So."]) for name, text in [("A", "x"), ("B", "pea"), ("C", "pear")]])
    press(reload(page), "ControlOrMeta+k", *"pea", "Enter")
    expect(texts(page).first).to_have_text("pea")
    press(page, "ArrowUp")
    expect(page.get_by_label("Search chats")).to_be_focused()
    press(page, "ArrowDown", "ArrowDown", "Enter")
    expect(texts(page).first).to_have_text("pear")
    press(page, "ArrowRight", "Enter", *"Fruit", "Enter")
    expect(page).to_have_title("Fruit · llamaserve")
