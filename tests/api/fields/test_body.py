"""Every field of a good request, spoiled in turn, on every dialect's route."""

import json

import pytest

MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
    {
        "role": "assistant",
        "reasoning_content": "r",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "c"},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}]
BODIES = {
    "/v1/chat/completions": {
        "model": "hello",
        "messages": MESSAGES,
        "tool_choice": "none",
        "tools": TOOLS,
        "stop": ["s"],
        "logit_bias": {"a": 1},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"k": "v"},
        "prediction": {"content": "p"},
    },
    "/v1/completions": {
        "prompt": [97, "a"],
        "echo": True,
        "seed": 1,
        "dry_multiplier": 1,
        "dry_sequence_breakers": ["b"],
    },
    "/completion": {"prompt": "a", "grammar": 'root ::= "a"', "n_predict": 1, "mirostat": 1, "samplers": "k"},
    "/api/generate": {
        "model": "hello",
        "prompt": "a",
        "format": {"const": "c"},
        "keep_alive": "1m",
        "options": {"num_ctx": 1},
    },
    "/tokenize": {"content": "a", "with_pieces": True},
}
SPOILERS = ["\ud83c", "\x00", "", -1, 10**400, [[]], {"\udfff": None}]


def spoiled(value):
    yield from SPOILERS
    if isinstance(value, dict):
        yield value | {"\ud83c": 1}
        yield from (value | {key: each} for key in value for each in spoiled(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], each, *value[at + 1 :]] for at in range(len(value)) for each in spoiled(value[at]))


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.slow
def test_a_spoiled_field_gets_an_answer_or_a_4xx(http, path):
    assert http.post(path, json=BODIES[path]).status_code == 200
    replies = [(body, http.post(path, content=json.dumps(body))) for body in spoiled(BODIES[path])]
    assert [
        (body, reply.text) for body, reply in replies if reply.status_code >= 500 or "internal_error" in reply.text
    ] == []
