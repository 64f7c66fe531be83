"""Stored stops, thinking budgets, and the warnings for an empty or unfinished answer, on the real engine."""

import json

import pytest
from gguf import TokenType

from llamaserve.core.requests import ChatRequest, CompletionRequest, Message, Tool
from llamaserve.service.reply import fold
from llamaserve.service.service import Service
from llamaserve.settings import Settings
from tests.support.puppet import Puppet
from tests.support.scripts import AGENT, CHATML, agent, chatml
from tests.support.server import write_catalog

pytestmark = pytest.mark.anyio

NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ADDRESSED = (
    "{% for m in messages %}{% if m.reasoning_content %}"
    "<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>{% endif %}"
    "{{ '<|start|>' + m.role + (' to=user' if m.role == 'assistant' else '') + '<|message|>' + m.content + '<|eot|>' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def ponderer(*answer):
    """It thinks for 20 tokens, and comes to its answer only after the template's blank line."""
    tags = dict.fromkeys(["<think>", "</think>", "\n\n"], TokenType.USER_DEFINED)
    script = ["<think>", *(f" w{i}" for i in range(20)), "</think>", "<|im_start|>", "\n\n", *answer]
    return Puppet(script, AGENT.replace("OPENED", ""), ["<|im_start|>", *tags], tags, eos="<|im_end|>")


@pytest.fixture(scope="module")
async def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    addressed = Puppet([" to=user", "<|message|>", "Good day"], ADDRESSED, ["<|start|>", "<|message|>"], eos="<|eot|>")
    call = ['<tool_call>\n{"name": "note", "arguments": {"text": "a ', "###", ' b"}}\n</tool_call>']
    models = {
        "thinker": {
            "path": agent("<think>", "A list ", "###", " none", "</think>", "Seven", " ### more"),
            "stop": "###",
        },
        "caller": {"path": agent(*call), "stop": "###"},
        "writer": {"path": chatml('{"text": "a ', "###", ' b"}'), "stop": "###"},
        "heading": {"path": chatml("###", " Title"), "stop": "###"},
        "addressed": {"path": addressed, "stop": ["<|start|>", "<|message|>", "<|eot|>", "user"]},
        "quoter": Puppet(['{"text": "a ', "<|im", "_end|>", ' b"}'], CHATML),
        "silent": agent("<think>", "Hmm.", "</think>", "\n\n"),
        "ponderer": ponderer("Four."),
        "mute-ponderer": ponderer(),
    }
    settings = Settings(catalog=write_catalog(folder, models), cache_dir=folder / "cache", threads=1)
    async with Service(settings) as service:
        yield service


async def ask(service, model, **fields):
    reply = await fold(service.generate(ChatRequest(model=model, messages=(Message("user", "Hi"),), **fields)))
    return reply.choices[0], {notice.code: notice.message for notice in reply.notices}


async def test_a_stored_stop_spares_the_reasoning_and_ends_the_answer_as_a_stop_string(service):
    choice, warnings = await ask(service, "thinker")
    assert (choice.reasoning, choice.text, warnings) == ("A list ### none", "Seven ", {})
    assert (choice.finished.cause, choice.finished.stop_string) == ("stop_string", "###")


async def test_a_stored_stop_spares_a_calls_arguments(service):
    choice, warnings = await ask(service, "caller", tools=(Tool("note", "", NOTE),))
    assert ([json.loads(call.arguments) for call in choice.calls], warnings) == ([{"text": "a ### b"}], {})


async def test_a_stored_stop_that_every_reply_begins_with_is_no_stop(service):
    choice, warnings = await ask(service, "addressed")
    assert (choice.text, choice.finished.cause, warnings) == ("Good day", "end_token", {})


@pytest.mark.parametrize(
    ("model", "fields", "cause"),
    [
        ("writer", {}, "the model's `stop` ("),
        ("writer", {"stop": ("a ",)}, "the request's `stop`"),
        ("writer", {"max_tokens": 1}, "`max_tokens`"),
        ("quoter", {}, "the end marker '<|im_end|>'"),
    ],
)
async def test_unfinished_json_says_what_cut_it(service, model, fields, cause):
    _, warnings = await ask(service, model, schema={"type": "object"}, **fields)
    assert list(warnings) == ["schema_cut"]
    assert cause in warnings["schema_cut"]


@pytest.mark.parametrize(
    ("model", "fields", "code", "cause"),
    [
        ("heading", {}, "empty_reply", "the model's `stop` ("),
        ("thinker", {"stop": ("Seven",)}, "empty_reply", "the request's `stop`"),
        ("silent", {}, "empty_reply", "after its reasoning, and"),
        ("silent", {"max_tokens": 4}, "spent_on_thinking", "Allow more tokens"),
        ("mute-ponderer", {"reasoning_budget": 3}, "empty_reply", "closed at its budget"),
        ("addressed", {"max_tokens": 2}, "empty_reply", "The limit of 2 tokens"),
        ("heading", {"regex": " "}, "empty_reply", "grammar or regex"),
    ],
)
async def test_an_empty_answer_says_why(service, model, fields, code, cause):
    choice, warnings = await ask(service, model, **fields)
    assert (choice.text.strip(), list(warnings)) == ("", [code])
    assert cause in warnings[code]


async def test_a_completion_that_a_stored_stop_empties_says_so(service):
    reply = await fold(service.generate(CompletionRequest(model="heading", prompts=(("a",),))))
    assert (reply.choices[0].text, [notice.code for notice in reply.notices]) == ("", ["empty_reply"])


async def test_a_spent_budget_ends_the_reasoning_with_a_sentence_and_the_templates_blanks(service):
    choice, warnings = await ask(service, "ponderer", reasoning_budget=3)
    assert choice.reasoning == " w0 w1...\n\nTime is up. I will give the final answer now."
    assert (choice.text, warnings) == ("Four.", {})


async def test_the_sentence_is_left_out_where_it_would_take_the_answers_tokens(service):
    choice, warnings = await ask(service, "ponderer", reasoning_budget=3, max_tokens=10)
    assert (choice.reasoning, choice.text, warnings) == (" w0 w1", "Four.", {})
