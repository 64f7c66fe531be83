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
        ("/v1/responses", {"input": "Hi"}, {"logit_bias": {"1": 1}, "max_completion_tokens": 1}),
        ("/v1/completions", {"prompt": "Hi"}, {"n_probs": 2, "reasoning_effort": "low"}),
        ("/api/chat", MESSAGES, {"temperature": 0, "num_predict": 1, "tool_choice": "required"}),
        ("/api/generate", {"prompt": "Hi", "raw": True}, {"think": True}),
    ],
)
def test_another_routes_field_is_named(http, route, body, fields):
    assert ignored_fields(http.post(route, json=body | fields | {"stream": False}).json()) == set(fields)
