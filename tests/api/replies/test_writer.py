import asyncio
import json

import pytest

from llamaserve.api.ollama.replies import LineWriter
from llamaserve.api.openai.chat import ChatWriter
from llamaserve.api.openai.writer import ChoicesBody
from llamaserve.api.replies.writer import Stream
from llamaserve.core.errors import ContextOverflow
from llamaserve.core.events import Accepted, TextDelta
from llamaserve.core.requests import Generation

pytestmark = pytest.mark.anyio


class Client:
    def __init__(self):
        self.status = None
        self.text = ""
        self.heard = asyncio.Event()

    async def read(self, events, writer=None, interval=1000.0):
        await Stream(events, writer or ChatWriter(ChoicesBody(), Generation()), interval)({}, None, self._send)

    async def _send(self, message):
        self.status = message.get("status", self.status)
        if message.get("body"):
            self.text += message["body"].decode()
            self.heard.set()


async def overflow(after=None):
    if after:
        await after.wait()
    raise ContextOverflow(9, 8)
    yield


async def test_an_early_error_leaves_the_status_free():
    client = Client()
    with pytest.raises(ContextOverflow):
        await client.read(overflow())
    assert client.status is None


async def test_after_a_heartbeat_the_error_travels_in_the_stream():
    client = Client()
    await client.read(overflow(client.heard), interval=0.01)
    *heartbeats, error, _ = client.text.split("\n\n")
    assert client.status == 200
    assert {json.loads(frame.removeprefix("data: "))["choices"][0]["delta"] == {} for frame in heartbeats} == {True}
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "context_length_exceeded"


async def test_ollamas_heartbeat_is_an_empty_message():
    client = Client()
    await client.read(overflow(client.heard), LineWriter("m", chat=True), interval=0.01)
    first, *_, last = map(json.loads, client.text.splitlines())
    assert (first["message"]["content"], first["done"]) == ("", False)
    assert "maximum context length" in last["error"]


async def test_heartbeats_go_on_while_a_long_prompt_is_read():
    async def events():
        yield Accepted("m", 1, 8)
        client.heard.clear()
        await client.heard.wait()
        yield TextDelta(0, "late\u2028")

    client = Client()
    await client.read(events(), interval=0.01)
    assert client.text.index('"role"') < client.text.index('"delta":{}') < client.text.index("late\\u2028")


async def test_a_bug_ends_the_stream_with_an_error_and_no_details(caplog):
    async def events():
        yield Accepted("m", 1, 8)
        raise KeyError("inner detail")

    client = Client()
    await client.read(events())
    assert '"code":"internal_error"' in client.text and "[DONE]" not in client.text
    assert "inner detail" in caplog.text and "inner detail" not in client.text
