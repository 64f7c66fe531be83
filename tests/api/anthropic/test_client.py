"""Anthropic's own client against the real server."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import tool_user
from tests.support.scripts import agent, chatml
from tests.support.server import serve

KEY = "open-sesame"
QUESTION = [{"role": "user", "content": "Hi"}]
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
MODELS = {
    "hello": chatml("Hello", " there", "!", context=256),
    "endless": {"path": chatml("la", "di", loop_from=0, context=256), "loop_guard": False},
    "thinker": agent("<think>", "\nLet me", " see.\n", "</think>", "\n\nFour."),
    "agent": tool_user("weather", {"city": "Oslo"}, result="sunny", answer=["It is", " fine."], thought="Look."),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("anthropic"), MODELS, "--api-key", KEY) as server:
        yield anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0, timeout=120)


@pytest.fixture(params=["plain", "streamed"])
def ask(request, client):
    def streamed(**fields):
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    create = client.messages.create if request.param == "plain" else streamed
    return lambda model, messages=QUESTION, **fields: create(
        model=model, messages=messages, **{"max_tokens": 999} | fields
    )


def test_a_reply(ask, client):
    reply = ask("hello", system="Be brief.")
    counted = client.messages.count_tokens(model="hello", system="Be brief.", messages=QUESTION).input_tokens

    assert [(block.type, block.text) for block in reply.content] == [("text", "Hello there!")]
    assert (reply.model, reply.stop_reason, reply.stop_sequence) == ("hello", "end_turn", None)
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
    assert counted == len("<system\nBe brief.>\n<user\nHi>\n<assistant\n")


@pytest.mark.parametrize(
    ("model", "fields", "ending"),
    [
        ("hello", {"max_tokens": 2}, ("max_tokens", None)),
        ("hello", {"stop_sequences": ["there"]}, ("stop_sequence", "there")),
        ("endless", {}, ("model_context_window_exceeded", None)),
    ],
)
def test_why_a_reply_ended(ask, model, fields, ending):
    reply = ask(model, **fields)
    assert (reply.stop_reason, reply.stop_sequence) == ending


def test_thinking_is_a_block_of_its_own(ask):
    thinking, text = ask("thinker", thinking={"type": "adaptive"}).content
    assert (thinking.thinking.strip(), text.text) == ("Let me see.", "Four.")


def test_a_tool_round_trip(ask):
    first = ask("agent", tools=[WEATHER])
    _, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask("agent", turns, tools=[WEATHER])
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It is fine.")


def test_a_call_cut_short_says_so(ask):
    reply = ask("agent", tools=[WEATHER], max_tokens=5)
    assert (reply.stop_reason, reply.content[-1].name) == ("max_tokens", "weather")


def test_an_overflow_has_anthropics_wording(ask):
    with pytest.raises(anthropic.BadRequestError) as raised:
        ask("hello", [{"role": "user", "content": "x" * 300}])
    assert raised.value.body["error"] == {
        "type": "invalid_request_error",
        "message": "prompt is too long: 319 tokens > 256 maximum",
        "code": "context_length_exceeded",
    }


def test_other_errors_have_anthropics_shape(ask, client):
    with pytest.raises(anthropic.NotFoundError) as unknown:
        ask("claude")
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client.with_options(api_key="wrong").messages.count_tokens(model="hello", messages=QUESTION)
    assert (unknown.value.body["type"], unknown.value.body["error"]["type"]) == ("error", "not_found_error")
    assert refused.value.body["error"]["type"] == "authentication_error"


def test_replies_match_the_clients_types_and_carry_warnings(client):
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"model": "agent", "messages": QUESTION, "max_tokens": 99, "tools": tools}
    plain = Message.model_validate(client.beta.messages.create(**fields).to_dict())
    stream = client.messages.create(**fields, stream=True)
    events = [TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict()) for event in stream]

    assert [event.type for event in events[-3:]] == ["content_block_stop", "message_delta", "message_stop"]
    assert plain.stop_cause == events[-2].delta.stop_cause == "end_token"
    assert plain.warnings == events[-2].warnings
    assert "tools[1]" in plain.warnings[0]["message"]
