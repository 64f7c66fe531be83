import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.frames import events, ignored_fields

HI = [{"role": "user", "content": "Hi"}]
GREETING = "Hello there, moon 🌙"
NOTE = {
    "type": "function",
    "function": {"name": "note", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}},
}


@pytest.fixture
def post(http):
    return lambda **body: http.post("/v1/chat/completions", json={"messages": HI, **body})


def test_a_plain_reply(scripted):
    reply = scripted.openai.chat.completions.create(model="hello", messages=HI)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.stop_cause) == (GREETING, "stop", "end_token")
    assert (reply.model, reply.object) == ("hello", "chat.completion")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply.timings["predicted_n"] == reply.usage.completion_tokens
    assert "warnings" not in reply.model_extra


def test_a_stream_joins_to_the_plain_reply(scripted):
    with scripted.openai.chat.completions.stream(model="hello", messages=HI, n=2) as stream:
        reply = stream.get_final_completion()
    assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [(GREETING, "stop")] * 2


def test_chunks_are_as_apps_need_them(post):
    response = post(stream=True, stream_options={"include_usage": True})
    *chunks, last = events(response)
    assert response.text.endswith("data: [DONE]\n\n")
    assert len({(chunk["id"], chunk["model"], chunk["object"]) for chunk in [*chunks, last]}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert all(chunk["choices"][0]["index"] == 0 and "usage" not in chunk for chunk in chunks)
    assert chunks[-1]["choices"][0]["stop_cause"] == "end_token"
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == post().json()["usage"]["total_tokens"]
    assert all(chunk["choices"] for chunk in events(post(stream=True)))


def test_a_follow_up_reports_cached_tokens(post):
    messages = [{"role": "user", "content": "A question that is long enough to be worth keeping in the cache."}]
    post(messages=messages)
    assert post(messages=messages).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip(scripted, stream):
    def ask(messages):
        chat = scripted.openai.chat.completions
        if not stream:
            return chat.create(model="caller", messages=messages, tools=[NOTE])
        with chat.stream(model="caller", messages=messages, tools=[NOTE], stream_options={"include_usage": True}) as s:
            return s.get_final_completion()

    first = ask(HI)
    [call] = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("note", {"text": "milk"})
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "r" * 200}]}
    second = ask([*HI, first.choices[0].message, result])
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 200 + len(call.function.arguments)


def test_a_calls_id_and_name_come_first(post):
    deltas = [chunk["choices"][0]["delta"] for chunk in events(post(model="caller", tools=[NOTE], stream=True))]
    [first], *rest = [delta["tool_calls"] for delta in deltas if "tool_calls" in delta]
    assert first["id"] and first["function"]["name"] == "note" and first["index"] == 0
    assert rest and all(call.keys() == {"index", "function"} for [call] in rest)


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "function": {"name": "note"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NOTE]}},
    ],
)
def test_tool_choice_forms(post, choice):
    reply = post(model="caller", tools=[NOTE], tool_choice=choice, parallel_tool_calls=False).json()
    assert [call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]] == ["note"]


def test_thinking_goes_to_reasoning_content(post):
    reply = post(model="thinker").json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hmmm.", "Four.")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 2
    deltas = [chunk["choices"][0]["delta"] for chunk in events(post(model="thinker", stream=True))]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hmmm."


def test_parse_gives_a_pydantic_object(scripted):
    class Count(pydantic.BaseModel):
        n: Literal[4]

    reply = scripted.openai.chat.completions.parse(model="counter", messages=HI, response_format=Count)
    assert reply.choices[0].message.parsed == Count(n=4)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": {"type": "json_object"}}, '{"n": 4}'),
        ({"response_format": {"type": "json_object", "schema": {"const": "a"}}}, '"a"'),
        ({"response_format": {"type": "json_schema", "schema": {"const": "b"}}}, '"b"'),
        ({"json_schema": {"const": "c"}}, '"c"'),
        ({"response_format": {"schema": {"const": "d"}}}, '"d"'),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"response_format": {"type": "text"}, "grammar": "", "json_schema": {}}, '{"n": 4} and more'),
    ],
)
def test_every_way_to_ask_for_a_format(post, fields, text):
    assert post(model="counter", **fields).json()["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_in_the_words_that_apps_match(scripted, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        scripted.openai.chat.completions.create(
            model="hello", messages=[{"role": "user", "content": "x" * 600}], stream=stream
        )
    assert (raised.value.code, raised.value.type) == ("context_length_exceeded", "invalid_request_error")
    assert raised.value.body["message"] == (
        "This model's maximum context length is 512 tokens. The request (619 tokens) "
        "exceeds the available context size (512 tokens); prompt is too long."
    )


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_tokens": 2}, "Hello there"),
        ({"max_tokens": "2"}, "Hello there"),
        ({"n_predict": 2}, "Hello there"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "Hello there"),
        ({"n_predict": 0}, ""),
        ({"max_tokens": -1}, GREETING),
        ({"max_tokens": None}, GREETING),
        ({"max_tokens": 10**30}, GREETING),
        ({"stop": ","}, "Hello there"),
        ({"stop": ["", " th"]}, "Hello"),
    ],
)
def test_limits_and_stops(post, fields, text):
    assert post(**fields).json()["choices"][0]["message"]["content"] == text


def test_what_apps_send_passes_without_a_warning(post):
    reply = post(
        messages=[
            {"role": "system", "content": [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}]},
            {"role": "developer", "content": "B"},
            {"role": "user", "content": "C", "name": None},
            {"role": "assistant", "content": None, "reasoning_content": "D", "cot_id": "1", "tool_calls": None},
            {"role": "system", "content": "E"},
            *HI,
        ],
        tools=[],
        tool_choice="auto",
        reasoning_effort=None,
        prompt_cache_key="k",
        user="u",
        store=False,
        top_n_sigma=0,
        seed=2**64 - 1,
        samplers="edskypmxt",
        dry_sequence_breakers='["\\n"]',
        cache_prompt=True,
    ).json()
    assert reply["choices"][0]["message"]["content"] == GREETING
    assert not ignored_fields(reply)


def test_a_tool_may_lack_a_description_and_parameters(post):
    bare = {"type": "function", "function": {"name": "note", "description": None, "parameters": None}}
    assert post(model="caller", tools=[bare], max_tokens=3).json()["choices"][0]["finish_reason"] == "length"


def test_known_fields_that_are_not_applied_are_named(scripted, post):
    fields = {"modalities": ["audio"], "store": True, "samplers": "kt", "cache_prompt": False, "best_of": 1}
    named = {"modalities", "store", "samplers", "cache_prompt", "tools[0]"}
    assert ignored_fields(post(**fields, tools=[{"type": "custom"}]).json()) == named
    assert ignored_fields(events(post(**fields, tools=[{"type": "custom"}], stream=True))[-1]) == named
    scripted.wait_for_log("`modalities` was not applied")


def test_the_last_message_can_be_continued(post):
    messages = [*HI, {"role": "assistant", "content": "Well"}]
    opened = post().json()["usage"]["prompt_tokens"]
    reply = post(messages=messages, continue_final_message=True, add_generation_prompt=False).json()
    assert reply["usage"]["prompt_tokens"] == opened + len("Well")


def test_logprobs_ride_with_their_text(post):
    plain = post(logprobs=True, top_logprobs=3, max_tokens=4).json()["choices"][0]["logprobs"]["content"]
    assert [entry["token"] for entry in plain] == ["Hello", " there", ",", " moon"]
    assert all(len(entry["top_logprobs"]) == 3 and -0.01 < entry["logprob"] <= 0 for entry in plain)
    for [choice] in (chunk["choices"] for chunk in events(post(logprobs=True, max_tokens=4, stream=True))):
        entries = choice["logprobs"]["content"] if choice["logprobs"] else []
        assert "".join(entry["token"] for entry in entries) == choice["delta"].get("content", "")


@pytest.mark.parametrize(
    ("bias", "text"), [({"65": 100}, "A"), ([["B", 100]], "B"), ([[65, 100], [65, False]], "Hello")]
)
def test_logit_bias_forms(post, bias, text):
    assert post(logit_bias=bias, max_tokens=1).json()["choices"][0]["message"]["content"] == text


@pytest.mark.parametrize("ending", [{"max_tokens": 0}, {"logit_bias": {"<|im_end|>": 100}}])
def test_an_empty_reply_has_an_empty_list_of_logprobs(post, ending):
    assert post(logprobs=True, **ending).json()["choices"][0]["logprobs"]["content"] == []
    assert events(post(logprobs=True, stream=True, **ending))[-1]["choices"][0]["logprobs"]["content"] == []


def test_a_bias_of_zero_is_no_ban(post):
    [first] = post(logprobs=True, max_tokens=1).json()["choices"][0]["logprobs"]["content"]
    assert post(logit_bias={first["id"]: 0}).json()["choices"][0]["message"]["content"] == GREETING


def test_a_prediction_leaves_the_reply_unchanged(post):
    reply = post(prediction={"type": "content", "content": [{"type": "text", "text": "Hello you"}]}).json()
    details = reply["usage"]["completion_tokens_details"]
    assert reply["choices"][0]["message"]["content"] == GREETING
    assert details["accepted_prediction_tokens"] + details["rejected_prediction_tokens"] == reply["timings"]["draft_n"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"n": 0}, "n"),
        ({"n": 65}, "n"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"dry_sequence_breakers": [1] * 65}, "dry_sequence_breakers"),
        ({"reasoning": dict.fromkeys(map(str, range(10_001)), 1)}, "reasoning"),
        ({"messages": []}, "messages"),
        ({"messages": [*HI, {}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"tools": [{"type": "function", "name": "flat"}]}, "tools[0]"),
        ({"response_format": {"type": "sound"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "response_format"),
    ],
)
def test_a_bad_value_is_a_400_that_names_it(post, fields, param):
    response = post(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("kind", ["video_url", "input_audio"])
def test_media_is_refused(post, kind):
    response = post(messages=[{"role": "user", "content": [{"type": "text", "text": "See"}, {"type": kind, kind: {}}]}])
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("`messages[0].content[1]`: This server reads text, ")


def test_half_a_character_and_nul_get_an_answer(http):
    body = json.dumps({"messages": [{"role": "user", "content": "cut \ud83c and \x00"}]})
    reply = http.post("/v1/chat/completions", content=body).json()
    assert reply["choices"][0]["message"]["content"] == GREETING
    assert [warning["code"] for warning in reply["warnings"]] == ["invalid_unicode"]


def test_an_unknown_model_is_a_404_that_lists_the_known(scripted):
    with pytest.raises(openai.NotFoundError, match="hello"):
        scripted.openai.chat.completions.create(model="gpt-3.5-turbo", messages=HI, stream=True)


def test_tokens_can_be_counted_without_a_reply(http, post):
    counted = http.post("/v1/chat/completions/input_tokens", json={"messages": HI}).json()
    assert counted["input_tokens"] == post().json()["usage"]["prompt_tokens"]


def test_a_stop_string_that_cuts_json_says_so(http):
    asked = {"messages": [{"role": "user", "content": "Count"}], "response_format": {"type": "json_object"}}
    reply = http.post("/v1/chat/completions", json={**asked, "model": "counter", "stop": "4"}).json()
    assert reply["choices"][0]["message"]["content"] == '{"n": '
    assert [warning["code"] for warning in reply["warnings"]] == ["schema_cut"]
