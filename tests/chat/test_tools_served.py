"""Tools, reasoning and structured output through the whole server."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from scripts.published_models import real_model
from tests.support.puppet import Puppet
from tests.support.scripts import CHATML, agent, chatml
from tests.support.server import serve

ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": CITY}}]
ONLY_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY | {"additionalProperties": False}}}

CHANNELS = """{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{%- for c in (m.tool_calls or [])[:1] %} to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>
{{- c.function.arguments | tojson }}<|call|>
{%- else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}
{{- '<|return|>' if m.role == 'assistant' else '<|end|>' }}{% endfor %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
THOUGHT = ["<|channel|>", "analysis<|message|>", "Hmm.", "<|end|>", "<|start|>"]


def harmony(*script):
    markers = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"]
    return Puppet([*THOUGHT, *script], CHANNELS, markers, eos="<|return|>")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    models = {
        "talker": chatml("No", " calls."),
        "thinker": agent(*(f" w{i}" for i in range(20)), "</think>", "Four.", opened=r"<think>\n"),
        "channel-call": harmony(
            "assistant<|channel|>commentary to=functions.weather", "<|message|>", '{"city": "Lima"}', "<|call|>"
        ),
        "channel-twice": harmony(
            "assistant<|channel|>commentary to=functions.weather",
            "<|channel|>commentary json",
            "<|message|>",
            '{"city": "Lima"}',
            "<|call|>",
        ),
        "blank-first": Puppet(
            ["<|tool_call_start|>", " [", 'weather(city="Lima")]', "<|tool_call_end|>"],
            "{{ tools | tojson if tools }}" + CHATML,
            ["<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>"],
            eos="<|im_end|>",
        ),
        "channel-answer": harmony("assistant<|channel|>final", "<|message|>", '{"city": "Lima"}'),
    }
    with serve(tmp_path_factory.mktemp("tools"), models) as server:
        yield server.openai


def ask(client, model, **options):
    reply = client.chat.completions.create(model=model, messages=ASK, temperature=0, max_tokens=300, **options)
    return reply.choices[0], [warning["code"] for warning in getattr(reply, "warnings", [])]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_call_made_of_control_tokens(client, tool_choice):
    choice, _ = ask(client, "channel-call", tools=TOOLS, tool_choice=tool_choice)
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "Lima"})], "tool_calls")
    assert choice.message.reasoning_content == "Hmm." and not choice.message.content


@pytest.mark.parametrize(
    "options", [{}, {"response_format": ONLY_CITY}, {"response_format": ONLY_CITY, "tools": TOOLS}]
)
def test_an_answer_in_a_channel(client, options):
    choice, _ = ask(client, "channel-answer", **options)
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", '{"city": "Lima"}')


@pytest.mark.parametrize("model", ["channel-twice", "blank-first"])
def test_a_call_is_read_after_a_repeated_channel_or_a_blank(client, model):
    choice, warnings = ask(client, model, tools=TOOLS)
    assert (calls(choice), choice.message.content or "", warnings) == ([("weather", {"city": "Lima"})], "", [])


def test_a_model_that_would_not_call_is_made_to(client):
    named = {"type": "function", "function": {"name": "weather"}}
    choice, warnings = ask(client, "talker", tools=TOOLS, tool_choice=named)
    assert calls(choice) in ([("weather", {"city": "Oslo"})], [("weather", {"city": "Lima"})])
    assert warnings == ["generic_tool_prompt"]


def test_a_budget_closes_the_reasoning(client):
    choice, _ = ask(client, "thinker", extra_body={"reasoning_budget": 3})
    assert choice.message.reasoning_content.startswith(" w0 w1 w2...\n\n")
    assert choice.finish_reason == "stop" and choice.message.content


def test_reasoning_that_is_switched_off_is_closed_at_once(client):
    choice, _ = ask(client, "thinker", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert not getattr(choice.message, "reasoning_content", "") and choice.message.content


def test_a_grammar_applies_after_the_reasoning(client):
    choice, _ = ask(client, "thinker", extra_body={"grammar": 'root ::= "Five."'})
    assert (choice.message.reasoning_content.split()[-1], choice.message.content) == ("w19", "Five.")


def test_what_a_grammar_can_not_enforce_is_named_and_checked(client):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    choice, warnings = ask(client, "talker", extra_body={"json_schema": schema})
    assert (choice.message.content, warnings) == ("[1, 1]", ["schema_not_enforced", "schema_mismatch"])


@pytest.mark.parametrize(("schema", "named"), [({"type": "list"}, "list"), ({"$ref": "#/$defs/lost"}, "lost")])
def test_an_invalid_schema_is_refused_by_name(client, schema, named):
    with pytest.raises(openai.BadRequestError, match=named):
        ask(client, "talker", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})


@pytest.fixture(scope="module")
def real_client(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("real"), {"real": real_model("HuggingFaceTB/SmolLM2-135M-Instruct")}) as server:
        yield server.openai


@pytest.mark.real_model
def test_a_real_model_fills_a_pydantic_model(real_client):
    class Person(pydantic.BaseModel):
        name: str
        age: int
        pet: Literal["cat", "dog"] | None

    messages = [{"role": "user", "content": "Ada is 36 and has a cat. Give her name, age and pet as JSON."}]
    reply = real_client.chat.completions.parse(model="real", messages=messages, response_format=Person, temperature=0)
    person = reply.choices[0].message.parsed
    assert (person.name, person.age) == ("Ada", 36)


@pytest.mark.real_model
def test_a_real_model_calls_a_tool_and_uses_its_result(real_client):
    choice, _ = ask(real_client, "real", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert calls(choice) == [("weather", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "It is 17 degrees in Oslo."}
    messages = [*ASK, choice.message, result]
    reply = real_client.chat.completions.create(
        model="real", messages=messages, tools=TOOLS, temperature=0, max_tokens=60
    )
    assert "17" in reply.choices[0].message.content
