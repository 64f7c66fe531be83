"""Templates that lose or refuse part of what agents send."""

import pytest

from llamaserve.api.fields.messages import ChatMessage
from llamaserve.core.requests import Message, Tool, ToolCall
from tests.support.formats import chat, chat_format, kept_as_text, model_info
from tests.support.scripts import AGENT, CHATML

TEXT = {"type": "string"}
NOTE = Tool("note", "Saves.", {"type": "object", "properties": {"text": TEXT}})
CALLS = tuple(ToolCall(f"id{text}", "note", f'{{"text": "{text}"}}') for text in "ab")
# Results stand inside the model's turn, and its text comes after them and ends the turn.
ONE_TURN = """{{ tools | tojson if tools }}{% for m in messages %}
{% if m.role == 'tool' %}[result]{{ m.content }}{% else %}
{% if loop.first or m.role != 'assistant' or messages[loop.index0 - 1].role == 'user' %}<turn>{{ m.role }} {% endif %}
{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{% if not m.tool_calls %}{{ m.content }}<end>{% endif %}{% endif %}
{% if m.role == 'tool' and messages[loop.index0 - 1].content %}{{ messages[loop.index0 - 1].content }}<end>{% endif %}
{% endfor %}{% if add_generation_prompt and messages[-1].role == 'user' %}<turn>assistant {% endif %}"""
OWN_NOTATION = """{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}
{% for key, p in t.function.parameters.properties.items() if key != 'type' %}
{{ key }} is {{ p.type }} {{ p.description }}{{ ', default ' + p.default if p.default is defined }}
{% endfor %}{% endfor %}""" + AGENT[AGENT.index("{%- for m in messages") :]
THINKING_PARTS = """{% for m in messages %}[INST]{% if m.content is string %}{{ m.content }}{% else %}
{% for p in m.content %}{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}
{% endif %}{% endfor %}"""


def prompt(template, *messages, tokens="", **options):
    format = chat_format(model_info(template, tokens))
    return format.prompt_text(format.prepare(chat(*messages, **options)))


def test_text_beside_a_call_leaves_the_turn_open():
    history = "Hi", Message("assistant", "One moment.", calls=CALLS[:1]), Message("tool", "Saved.", call_id="ida")
    shown = prompt(ONE_TURN, *history, tokens="<turn> <end>", tools=(NOTE,))
    assert "<turn>assistant One moment.<tool_call>" in shown and shown.endswith("[result]Saved.")


@pytest.mark.parametrize("template", [AGENT, CHATML])
def test_results_take_the_order_of_their_calls(template):
    results = [Message("tool", f"Result {text}", call_id=f"id{text}") for text in "bca"]
    shown = prompt(template, "Hi", Message("assistant", calls=CALLS), *results, tools=(NOTE,))
    assert shown.index("Result a") < shown.index("Result b") < shown.index("Result c")


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"type": TEXT | {"description": "Shown"}}},
        {"properties": {"a": {"type": "object", "properties": {"Shown": TEXT}}}},
        {"properties": {"a": {"anyOf": [{"const": "Shown"}, {"type": "null"}]}}},
        {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["Shown"]}}},
        {"properties": {"a": {"type": "array", "default": ["Shown"]}}},
        {"title": "Shown"},
    ],
)
def test_what_a_template_hides_or_fails_on_is_in_the_description(parameters):
    shown = prompt(OWN_NOTATION, "Hi", tools=(NOTE, Tool("other", "", parameters)))
    assert "Shown" in shown and "note: Saves.\n" in shown


def test_a_tool_on_which_the_template_recurses_without_end_is_simplified():
    endless = "{% macro kind(p) %}{{ p.type or kind(p) }}{% endmacro %}"
    optional = Tool("other", "", {"properties": {"a": {"anyOf": [{"const": "Shown"}, {"type": "null"}]}}})
    assert "Shown" in prompt(endless + OWN_NOTATION.replace("p.type", "kind(p)"), "Hi", tools=(optional,))


def test_reasoning_comes_and_goes_as_a_part_of_the_content():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]}, {"type": "text", "text": "4"}]
    answer = ChatMessage.parse({"role": "assistant", "content": parts}).to_message()
    assert "[THINK]Add.[/THINK]4" in prompt(THINKING_PARTS, "2 + 2?", answer, "Sure?")


def test_reasoning_tags_are_markers_except_in_what_a_user_wrote():
    format = chat_format(model_info(THINKING_PARTS, "[INST] [THINK] [/THINK]"))
    assert kept_as_text(format, chat(Message("system", "Use [THINK] and [/THINK], not [INST]."), "[THINK]")) == [
        "[INST]",
        "[THINK]",
    ]


@pytest.mark.parametrize(("wanted", "taken"), [("high", "xhigh"), ("minimal", "low"), ("low", "low")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(wanted, taken):
    guard = "{% if reasoning_effort | default('low') not in ['low', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}"
    format = chat_format(model_info(guard + "{# </think> #}{{ reasoning_effort }}" + CHATML))
    rendered = format.prepare(chat("Hi", reasoning_effort=wanted))
    assert format.prompt_text(rendered).startswith(taken)
    assert [notice.code for notice in rendered.notices] == ["reasoning_effort_changed"] * (wanted != taken)
