"""A client's watchdog sees only the events that its library yields. A heartbeat must be one, and change nothing."""

import anthropic
import httpx2
import openai
import pytest

from llamaserve.api.anthropic.writer import MessageWriter
from llamaserve.api.openai.chat import ChatWriter
from llamaserve.api.openai.writer import ChoicesBody
from llamaserve.core.events import (
    Accepted,
    ArgumentsDelta,
    CallStarted,
    Finished,
    ReasoningDelta,
    TextDelta,
    Timings,
    Usage,
)
from llamaserve.core.requests import Generation

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
SILENCE = None
END = Finished(0, "tool_calls", "end_token", None, Usage(9, 0, 5), Timings(1, 1), ())
CALL = CallStarted(0, 0, "call_1", "f"), ArgumentsDelta(0, 0, '{"a"'), SILENCE, ArgumentsDelta(0, 0, ": 1}")


def client_of(library, writer, *events):
    """A client whose request gets these events, with one heartbeat for each silence."""
    body = "".join(writer.heartbeat() if event is SILENCE else writer.frames(event) for event in events)
    response = httpx2.Response(200, text=body + writer.closing(), headers={"content-type": "text/event-stream"})
    return library(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: response)))


def test_openai_s_client_yields_each_heartbeat():
    events = SILENCE, Accepted("m", 9, 99), SILENCE, TextDelta(0, "So"), SILENCE, *CALL, END

    def read(events):
        client = client_of(openai.OpenAI, ChatWriter(ChoicesBody(model="m"), Generation()), *events)
        with client.chat.completions.stream(**ASK) as stream:
            chunks = sum(event.type == "chunk" for event in stream)
            return chunks, stream.get_final_completion().choices[0].message

    (chunks, message), (plain_chunks, plain) = read(events), read(filter(None, events))
    assert chunks - plain_chunks == events.count(SILENCE)
    assert message == plain and (message.role, message.content) == ("assistant", "So")


@pytest.mark.parametrize(
    ("before", "kinds"),
    [
        ([SILENCE, SILENCE, Accepted("m", 9, 99), SILENCE], ["text", "tool_use"]),
        (
            [Accepted("m", 9, 99, may_reason=True), SILENCE, ReasoningDelta(0, "Hm"), SILENCE],
            ["thinking", "text", "tool_use"],
        ),
    ],
    ids=["while it loads", "while it thinks"],
)
def test_anthropic_s_client_yields_an_event_for_each_heartbeat(before, kinds):
    events = *before, TextDelta(0, "So"), SILENCE, *CALL, END
    with client_of(anthropic.Anthropic, MessageWriter("m"), *events).messages.stream(max_tokens=9, **ASK) as stream:
        deltas = [event.delta.to_dict() for event in stream if event.type == "content_block_delta"]
        message = stream.get_final_message()
    empty = [delta for delta in deltas if "" in delta.values() and "signature" not in delta]
    assert len(empty) == events.count(SILENCE)
    assert [block.type for block in message.content] == kinds
    assert (message.content[-2].text, message.content[-1].input, message.usage.input_tokens) == ("So", {"a": 1}, 9)
