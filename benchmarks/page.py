"""Times the chat page in Chromium, with a chat of 500 messages and with 1,000 chats. Run nothing else meanwhile."""

import argparse
import statistics
import tempfile
from pathlib import Path

from playwright.sync_api import Page, expect

from tests.support.browser import chat, chat_record, chromium, open_tab, profile, prompt, ready, store_chats
from tests.support.scripts import chatml
from tests.support.server import serve

QUESTION = "How do I sort a list of records by two keys, when the second is to run backwards?"
ANSWER = (
    "Give `sorted` a **key** that returns a tuple. " * 8
    + "\n\n- It is stable.\n- It takes $O(n \\log n)$ steps.\n\n"
    + "```python\nrows = sorted(rows, key=lambda row: (row.name, -row.age))\nprint(rows[0])\n```\n"
)
TYPED = "Thanks. And what if one of the keys is missing in some rows?"
# The two watchers stop their clock in the first task after a frame, which is when that frame has been drawn.
WATCH_OPENING = """{
    const look = () => {
        const isOpen = document.querySelector("#chats a") && document.querySelector("article:last-child .code");
        if (isOpen) setTimeout(() => (window.opened = performance.now()));
        else requestAnimationFrame(look);
    };
    requestAnimationFrame(look);
}"""
CLICK = "(link) => { const now = performance.now(); link.click(); return now; }"
WATCH_KEYS = """() => {
    window.delays = [];
    addEventListener("keydown", ({ timeStamp }) => {
        requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp)));
    });
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    long, many = [_record("open", 500)], [_record(f"Chat {number}", 10) for number in range(999)]
    cases = {
        "One chat of 10 messages": [_record("open", 10)],
        "One chat of 500 messages": long,
        "1,000 chats of 10 messages": [_record("open", 10), *many],
        "A chat of 500 messages among 1,000": long + many,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(Path(folder), {"hello": {"path": chatml("Hello!", context=2**18), "context": 2**18}}) as server,
        chromium() as browser,
    ):
        print(f"Chromium {browser.version}, in ms, as median / slowest\n")
        print(
            "| Stored | Loading the page | Opening from the list | From a key to its frame |\n| --- | --- | --- | --- |"
        )
        for name, records in cases.items():
            with profile(browser, server.url) as context:
                context.add_init_script(WATCH_OPENING)
                page = open_tab(context)
                chat(page, "Hi")  # with the model loaded, typing also counts tokens
                store_chats(page, records)
                loads, clicks = ([step(page) for _ in range(rounds)] for step in (_loading, _clicking))
                print(f"| {name} | {_spread(loads)} | {_spread(clicks)} | {_spread(_typing(page))} |", flush=True)


def _record(name: str, messages: int) -> dict:
    return chat_record(name, [QUESTION, ANSWER] * (messages // 2))


def _loading(page: Page) -> float:
    """From asking for the chat's address until the list is drawn and the last reply is rendered."""
    page.goto("about:blank")
    page.goto("/#open")
    return _opened(page)


def _clicking(page: Page) -> float:
    """From a click in the list until the same, in a page that has not shown this chat yet."""
    page.goto("about:blank")
    page.goto("/")
    ready(page)
    page.wait_for_timeout(500)  # for the work that the start left
    clicked = page.locator("#chats a[href='#open']").evaluate(CLICK)
    return _opened(page) - clicked


def _opened(page: Page) -> float:
    return page.wait_for_function("() => window.opened", polling=200).json_value()


def _typing(page: Page) -> list[float]:
    expect(page.locator("#context")).to_be_visible()
    prompt(page).focus()
    page.evaluate(WATCH_KEYS)
    page.keyboard.type(TYPED, delay=80)
    return page.evaluate("delays")


def _spread(times: list[float]) -> str:
    return f"{statistics.median(times):.0f} / {max(times):.0f}"


if __name__ == "__main__":
    main()
