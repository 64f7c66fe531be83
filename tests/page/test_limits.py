"""A chat goes on when its attachments pass the server's limits on one request."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import button, chat, chat_record, last_reply, reload, sent, upload
from tests.support.projectors import base64_of, write_seeing_model
from tests.support.server import serve

LIMITS = {"LLAMASERVE_MAX_BODY": "1500000", "LLAMASERVE_MAX_PICTURES": "6"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    seer = {"path": write_seeing_model(folder / "seeing", "gemma3"), "max_tokens": 2}
    with serve(folder, {"seer": seer}, env=LIMITS) as server:
        yield server


def photo(side):
    grain = np.random.default_rng(0).integers(100, 150, (side, side, 3), np.uint8)
    return "data:image/jpeg;base64," + base64_of(Image.fromarray(grain), "JPEG", quality=90)


def open_chat_with(page, kind, files):
    """Opens a chat that has a turn for each file."""
    record = chat_record("Files", ["Look", "So."] * len(files), "seer")
    for number, question in enumerate(record["messages"][::2]):
        question["attachments"] = [{"id": str(number), "kind": kind, "name": str(number)}]
    export = {"format": "llamaserve-chats", "version": 2, "chats": [record], "attachments": dict(enumerate(files))}
    page.locator("#import-file").set_input_files(upload("chats.json", json.dumps(export).encode()))
    page.get_by_role("link", name="Files").click()


def picture_sizes(request):
    parts = [part for turn in request["messages"] if isinstance(turn["content"], list) for part in turn["content"]]
    files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts if "image_url" in part]
    return [Image.open(io.BytesIO(file)).width for file in files]


def test_photos_are_sent_smaller_once_they_no_longer_fit(page):
    open_chat_with(page, "picture", [photo(1200)] * 3)
    with sent(page) as request:
        reply = chat(page, "And now?")
    assert picture_sizes(request) == [1024] * 3
    expect(reply.locator(".notes")).to_contain_text("The pictures were scaled down to one megapixel")
    expect(reply.locator(".facts")).to_contain_text("tokens of context")
    expect(reload(page).locator("article img").last).to_have_js_property("naturalWidth", 1200)


def test_the_oldest_pictures_are_left_out_past_the_most_that_the_server_takes(page):
    open_chat_with(page, "picture", [photo(side) for side in range(11, 18)])
    with sent(page) as request:
        reply = chat(page, "And now?")
    assert picture_sizes(request) == [15, 16, 17]
    expect(reply.locator(".notes")).to_contain_text("The oldest pictures (4) were left out")
    expect(reply.locator(".facts")).to_contain_text("tokens of context")


def test_a_chat_with_too_much_text_can_go_on_without_its_oldest_turns(page):
    open_chat_with(page, "text", ["a" * 1_500_000])
    reply = chat(page, "And now?")
    expect(reply.locator(".error")).to_contain_text("larger than the server's limit")
    button(reply, "Go on without the oldest turns").click()
    expect(last_reply(page).locator(".notes")).to_contain_text("The oldest messages (2) were left out")
    expect(reply.locator(".facts")).to_contain_text("tokens of context")
