"""The two dialects that send blocks, when things go wrong."""

import asyncio
import json

import pytest

from llamaserve.api.anthropic.writer import MessageWriter
from llamaserve.api.replies.writer import Stream
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.api.responses.writer import ResponseWriter
from llamaserve.core.errors import WorkerDied
from llamaserve.core.events import Accepted, ArgumentsDelta, CallStarted, Finished, TextDelta, Timings, Usage


async def late_failure(writer):
    sent, beaten = [], asyncio.Event()

    async def send(message):
        sent.append(message.get("body", b"").decode())
        if len(sent) == 3:
            beaten.set()

    async def events():
        await beaten.wait()
        yield Accepted("model", 1, 10)
        yield TextDelta(0, "Hel")
        raise WorkerDied("The worker died.")

    await Stream(events(), writer, interval=0.001)({}, None, send)
    frames = [frame.split("\n") for frame in "".join(sent).split("\n\n")[:-1]]
    parsed = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in parsed]
    return parsed


@pytest.mark.anyio
async def test_messages_pings_and_then_sends_an_error_event():
    events = await late_failure(MessageWriter("m"))
    assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
    assert events[-1]["error"] == {"type": "api_error", "message": "The worker died.", "code": "worker_died"}


@pytest.mark.anyio
async def test_responses_stays_in_progress_and_then_fails():
    events = await late_failure(ResponseWriter(ResponsesBody.parse({"input": "Hi"}), bool))
    assert [event["type"] for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
    assert (events[-1]["type"], events[-1]["response"]["error"]["code"]) == ("response.failed", "worker_died")


@pytest.mark.parametrize(
    ("reason", "given"), [("length", {"path": "/a"}), ("tool_calls", {"invalid_json": '{"path": "/a'})]
)
def test_broken_arguments_pass_for_an_input_only_in_a_reply_that_says_it_was_cut(reason, given):
    writer = MessageWriter("m")
    writer.reply.add(CallStarted(0, 0, "id", "remove"))
    writer.reply.add(ArgumentsDelta(0, 0, '{"path": "/a'))
    writer.reply.add(Finished(0, reason, "end_token", None, Usage(), Timings(0, 0), ()))
    assert writer.plain_reply()["content"][0]["input"] == given


def test_a_plain_reply_has_its_blocks_in_the_order_of_the_stream():
    writer = MessageWriter("m")
    ending = Finished(0, "tool_calls", "end_token", None, Usage(), Timings(0, 0), ())
    for event in (
        TextDelta(0, "A"),
        CallStarted(0, 0, "1", "f"),
        ArgumentsDelta(0, 0, "{}"),
        TextDelta(0, "B"),
        ending,
    ):
        writer.reply.add(event)
    assert [block["type"] for block in writer.plain_reply()["content"]] == ["text", "tool_use", "text"]
