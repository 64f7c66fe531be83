import json

import ollama
import pytest

from tests.support.frames import ignored_fields

HI = [{"role": "user", "content": "Hi"}]
GREETING = "Hello there, moon 🌙"


def note(text: str) -> str:
    """Save a note."""
    return text


@pytest.fixture
def client(scripted):
    return ollama.Client(scripted.url)


def test_a_plain_reply(client):
    reply = client.chat("hello:latest", HI)
    assert (reply.model, reply.message.content, reply.done, reply.done_reason) == (
        "hello:latest",
        GREETING,
        True,
        "stop",
    )
    assert reply.prompt_eval_count == 21
    assert reply.total_duration >= reply.eval_duration > 0


def test_a_stream_joins_to_the_plain_reply(client):
    chunks = list(client.chat("hello", HI, stream=True))
    assert "".join(chunk.message.content for chunk in chunks) == GREETING
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]


def test_replies_stream_by_default(http):
    response = http.post("/api/generate", json={"prompt": "Hi", "options": {"num_predict": 2}})
    *lines, last = map(json.loads, response.text.splitlines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert ("".join(line["response"] for line in lines), last["done_reason"]) == ("Hello there", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(client, stream):
    def ask(messages):
        reply = client.chat("caller", messages, tools=[note], stream=stream)
        chunks = list(reply) if stream else [reply]
        return next(chunk.message for chunk in chunks if chunk.message.tool_calls), chunks[-1].prompt_eval_count

    message, first_prompt = ask(HI)
    [call] = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("note", {"text": "milk"})
    _, second_prompt = ask([*HI, message, {"role": "tool", "tool_name": "note", "content": "r" * 200}])
    assert second_prompt > first_prompt + 200 + len('{"text": "milk"}')


def test_a_call_cut_short_comes_as_text(client):
    reply = client.chat("caller", HI, tools=[note], options={"num_predict": 4})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")
    assert reply.message.content.endswith('{"text": "milk')


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400(client, stream):
    with pytest.raises(ollama.ResponseError, match="maximum context length is 512") as raised:
        list(client.chat("hello", [{"role": "user", "content": "x" * 600}], stream=stream))
    assert raised.value.status_code == 400


def test_thinking(client):
    message = client.chat("thinker", HI, think=True).message
    assert (message.thinking, message.content) == ("Hmmm.", "Four.")
    assert "".join(chunk.thinking or "" for chunk in client.generate("thinker", "Hi", stream=True)) == "Hmmm."


@pytest.mark.parametrize(("shape", "text"), [("json", '{"n": 4}'), ({"const": "a"}, '"a"'), ("", '{"n": 4} and more')])
def test_format(client, shape, text):
    assert client.chat("counter", HI, format=shape).message.content == text


def test_generate_with_a_system_prompt_raw_and_with_a_suffix(client):
    assert client.generate("hello", "Hi", system="s" * 100).prompt_eval_count > 121
    assert client.generate("hello", "Hi", raw=True).prompt_eval_count == 2
    assert client.generate("coder", "ab", suffix="c").prompt_eval_count == 6


def test_logprobs(client):
    reply = client.chat("hello", HI, logprobs=True, top_logprobs=2, options={"num_predict": 2})
    assert [(entry.token, len(entry.top_logprobs)) for entry in reply.logprobs] == [("Hello", 2), (" there", 2)]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"num_ctx": 512, "temperature": 0, "seed": 1, "stop": ["x"]}}, set()),
        ({"options": {"num_ctx": 4096, "num_gpu": 0}}, {"options.num_ctx", "options.num_gpu"}),
        ({"keep_alive": "5m", "context": [1], "template": "{{ .Prompt }}"}, {"context", "template"}),
    ],
)
def test_options_that_are_not_applied_are_reported(http, fields, named):
    assert ignored_fields(http.post("/api/generate", json={"prompt": "Hi", "stream": False, **fields}).json()) == named


def test_a_model_that_cannot_see_refuses_images(client):
    with pytest.raises(ollama.ResponseError, match="text only"):
        client.chat("hello", [{"role": "user", "content": "See", "images": [b"png"]}])
    with pytest.raises(ollama.ResponseError, match="text only"):
        client.generate("hello", "See", images=[b"png"])


def test_no_prompt_loads_and_unloads(client):
    def loaded():
        return {model.model: model.context_length for model in client.ps().models}

    assert client.generate("counter").done_reason == "load"
    assert loaded()["counter"] == 4096
    assert client.chat("counter", keep_alive="0s").done_reason == "unload"
    assert "counter" not in loaded()


def test_a_load_s_unapplied_options_are_in_the_reply_and_the_log(scripted, http):
    reply = http.post("/api/generate", json={"options": {"main_gpu": 1}}).json()
    assert ignored_fields(reply) == {"options.main_gpu"}
    scripted.wait_for_log("hello: asked to load.*`options.main_gpu` was not applied")
