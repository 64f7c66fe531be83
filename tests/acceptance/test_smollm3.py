"""The shipped `smollm3-3b`, end to end: it thinks, calls tools and stops by itself. `make test-large` runs this."""

import json

import pytest

from llamaserve.registry.catalog.shipped import find_shipped
from scripts.published_models import CACHE
from tests.support.server import serve

pytestmark = pytest.mark.large_model

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "A city's weather.", "parameters": CITY},
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    models = {"m": {"hf": find_shipped("smollm3-3b").hf, "context": 4096}}
    environment = {"LLAMASERVE_CACHE_DIR": str(CACHE), "LLAMASERVE_THREADS": ""}
    with serve(tmp_path_factory.mktemp("smollm3"), models, env=environment) as server:
        create = server.openai.with_options(timeout=3600).chat.completions.create

        def ask(question, *history, max_tokens=1000, tools=None, **body):
            messages = [{"role": "user", "content": question}, *history]
            body |= {"tools": tools} if tools else {}
            reply = create(model="m", messages=messages, temperature=0, max_tokens=max_tokens, extra_body=body)
            return reply.choices[0]

        yield ask


def assert_ends_by_itself(choice, expected):
    assert (choice.finish_reason, choice.stop_cause) == ("stop", "end_token")
    assert expected in choice.message.content.lower()
    assert "<|" not in choice.message.content and "think>" not in choice.message.content


def test_it_thinks_and_then_answers(ask):
    choice = ask("What is the capital of France? Answer in one word.")
    assert len(choice.message.reasoning_content) > 20
    assert_ends_by_itself(choice, "paris")


def test_it_answers_at_once_with_thinking_off(ask):
    choice = ask("What is the capital of France? Answer in one word.", reasoning_effort="none")
    assert not getattr(choice.message, "reasoning_content", None)
    assert_ends_by_itself(choice, "paris")


def test_it_answers_when_its_thinking_budget_is_spent(ask):
    assert_ends_by_itself(ask("What is 2 + 2?", reasoning_budget=20), "4")


@pytest.mark.parametrize("thinking", [{"reasoning_effort": "none"}, {}], ids=["at once", "after thinking"])
def test_it_calls_a_tool_and_uses_the_result(ask, thinking):
    question = "What is the weather in Oslo now?"
    choice = ask(question, tools=[WEATHER], **thinking)
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}
    assert_ends_by_itself(ask(question, choice.message.to_dict(), result, tools=[WEATHER], **thinking), "17")
