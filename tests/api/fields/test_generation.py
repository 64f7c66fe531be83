import json

import pytest

from tests.support.frames import ignored_fields

MESSAGES = {"messages": [{"role": "user", "content": "Hi"}]}
CONVERSATIONS = {"/v1/chat/completions": MESSAGES, "/v1/messages": MESSAGES, "/v1/responses": {"input": "Hi"}}


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_a_field_that_no_route_applies_is_named_on_each(http, route):
    fields = {"return_progress": True, "timings_per_token": True, "cache_prompt": False}
    assert ignored_fields(http.post(route, json=CONVERSATIONS[route] | fields).json()) == set(fields)


@pytest.mark.parametrize(
    ("route", "body", "fields"),
    [
        ("/v1/messages", MESSAGES, {"n": 2, "grammar": 'root ::= "a"', "response_format": {"type": "json_object"}}),
        ("/v1/responses", {"input": "Hi"}, {"logit_bias": {"1": 1}}),
        ("/v1/completions", {"prompt": "Hi"}, {"n_probs": 2, "reasoning_effort": "low"}),
        ("/api/chat", MESSAGES, {"temperature": 0, "num_predict": 1, "tool_choice": "required"}),
        ("/api/generate", {"prompt": "Hi", "raw": True}, {"think": True}),
    ],
)
def test_another_routes_field_is_named(http, route, body, fields):
    assert ignored_fields(http.post(route, json=body | fields | {"stream": False}).json()) == set(fields)


def chat(http, **fields):
    return http.post("/v1/chat/completions", json=MESSAGES | {"temperature": 0} | fields).json()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"max_output_tokens": 2}, "Hello there"),
        ({"max_new_tokens": 2}, "Hello there"),
        ({"options": {"num_predict": 2}}, "Hello there"),
        ({"stop_sequences": [","]}, "Hello there"),
        ({"guided_choice": ['a "b"']}, 'a "b"'),
        ({"structured_outputs": {"regex": "Hello t/{2}"}}, "Hello t//"),
        ({"structured_outputs": {"json": '{"const": 4}'}}, "4"),
        ({"temperature": 2.5, "top_k": 1, "max_tokens": 1}, "Hello"),
    ],
)
def test_another_servers_spelling_is_applied(http, fields, text):
    reply = chat(http, **fields)
    assert (reply["choices"][0]["message"]["content"], reply.get("warnings")) == (text, None)


def test_a_bad_word_is_never_written_in_any_tokens(http):
    text = chat(http, bad_words=["e, m"], max_tokens=8)["choices"][0]["message"]["content"]
    assert text.startswith("Hello there,") and "e, m" not in text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temprature": 0}, "`temprature` was not applied: there is no such field. The nearest is `temperature`"),
        ({"do_sample": False}, "`do_sample`"),
        ({"options": {"num_ctx": 9}}, "`num_ctx`"),
        ({"max_tokens": 2, "n_predict": 3}, "`n_predict` was not applied: `max_tokens` is given too"),
        ({"thinking": {"budget": 5}}, "`thinking.budget`"),
        ({"messages": [{"role": "user", "contnet": "Hi"}]}, "`messages[].contnet`"),
    ],
)
def test_an_unknown_field_is_named_at_any_depth(http, fields, words):
    assert words in " ".join(warning["message"] for warning in chat(http, **fields)["warnings"])


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("/api/chat", MESSAGES, "shift"),
        ("/api/generate", {"prompt": "Hi"}, "truncate"),
        ("/completion", {"prompt": "Hi"}, "n_keep"),
    ],
)
def test_a_request_to_shift_the_context_is_named(http, route, body, field):
    assert ignored_fields(http.post(route, json=body | {field: True, "stream": False}).json()) == {field}


@pytest.mark.parametrize(
    ("route", "key", "fields"),
    [("/api/chat", "messages", {"truncate": True}), ("/v1/responses", "input", {"truncation": "auto"})],
)
def test_a_request_may_ask_for_trimming(http, route, key, fields):
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant", "user")]
    assert http.post(route, json={key: turns, "stream": False}).status_code == 400
    reply = http.post(route, json={key: turns, "stream": False} | fields).json()
    assert [warning["code"] for warning in reply["warnings"]] == ["history_trimmed"]


@pytest.mark.parametrize("fields", [{"thinking": {"display": "omitted"}}, {"reasoning": {"exclude": True}}])
def test_thinking_can_be_kept_out_of_the_reply(http, fields):
    reply = http.post("/v1/messages", json=MESSAGES | {"model": "thinker"} | fields).json()
    assert reply["content"] == [{"type": "text", "text": "Four."}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "y" * 1500}]}),
        ("/v1/responses", {"input": "z" * 1500}),
        ("/v1/completions", {"prompt": "v" * 1500}),
        ("/completion", {"prompt": {"prompt_string": "w" * 1500}}),
    ],
)
def test_a_stream_reports_its_progress_through_the_prompt(http, route, body):
    asked = {"model": "counter", "stream": True, "return_progress": True, "timings_per_token": True}
    chunks = [
        json.loads(line[6:]) for line in http.post(route, json=body | asked).iter_lines() if line[:7] == "data: {"
    ]
    first, *_, last = reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    done = [report["processed"] for report in reports]
    assert (first["processed"], last["processed"]) == (first["cache"], last["total"])
    assert done == sorted(set(done)) and len(done) > 3
    assert {1, 2, 3} <= {chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk}


def test_the_prompt_can_be_seen(http):
    def shown(**fields):
        return http.post("/apply-template", json=MESSAGES | fields).json()["prompt"]

    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert (shown(), shown(add_generation_prompt=False)) == (turn + "<|im_start|>assistant\n", turn)
    assert shown(model="thinker", enable_thinking=False).endswith("<think>\n</think>")
    assert "The sky is green." in shown(documents=[{"title": "Sky", "text": "The sky is green."}])


def test_a_native_completion_gives_the_fields_that_were_asked_for(http):
    fields = ["content", "tokens", "prompt", "generation_settings/n_predict"]
    body = {"prompt": "Go", "n_predict": 1, "return_tokens": True, "response_fields": fields}
    reply = http.post("/completion", json=body).json()
    assert http.post("/detokenize", json={"tokens": reply.pop("tokens")}).json() == {"content": "Hello"}
    assert reply == {"content": "Hello", "prompt": "Go", "generation_settings/n_predict": 1}
