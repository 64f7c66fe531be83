"""What the tests of the samples share. A release wrote each sample, and none is ever written again."""

import io
import re
import sys
from contextlib import redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import patch

SAMPLES = Path(__file__).with_name("samples")
ROOT = "$ROOT"  # stands for the folder that a sample was written in


def command(*arguments):
    """What `llamaserve` prints. It runs in this process, which is many times quicker."""
    (script,) = entry_points(group="console_scripts", name="llamaserve")
    with patch.object(sys, "argv", ["llamaserve", *map(str, arguments)]), redirect_stdout(io.StringIO()) as out:
        try:
            script.load()()
        except SystemExit as ending:
            assert not ending.code
    return out.getvalue()


def listed(catalog):
    """Each model's name, size and source."""
    rows = [re.split(r"\s{2,}", line.strip()) for line in command("list", "--catalog", catalog).splitlines()[1:]]
    return {name: [size, source] for name, size, _, source in rows}


def shown_chats(page):
    """What the page shows of each chat, by its title."""
    chats = {}
    for title in page.locator("#chats a").all_text_contents():
        page.get_by_role("link", name=title, exact=True).click()
        page.locator("#chats a[aria-current=page]", has_text=title).wait_for()
        page.wait_for_function("() => !document.querySelector('.unrendered')")
        parts = page.locator("article .content, article .reasoning, article .notes li").all_text_contents()
        page.get_by_role("button", name="Settings", exact=True).click()
        settings = [page.get_by_label(label).input_value() for label in ("System prompt", "Temperature")]
        page.keyboard.press("Escape")
        chats[title] = [page.get_by_label("Model", exact=True).input_value(), *settings, *map(str.strip, parts)]
    return chats
