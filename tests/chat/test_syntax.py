from dataclasses import replace

import pytest

from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.sandbox import Template
from llamaserve.chat.syntax import ReplySyntax
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import ThinkingBlock
from llamaserve.core.model.info import SpecialToken, VocabularyInfo
from llamaserve.core.requests import ChatRequest, CompletionRequest, Message, Tool, ToolCall
from tests.support.formats import chat_format, model_info
from tests.support.replies import Parsed, parse
from tests.support.scripts import AGENT, CHATML

NOTE = Tool("note", "Save a note", {"type": "object", "properties": {"text": {"type": "string"}}})
ASK = Message("user", "Hello")
HISTORY = (
    ASK,
    Message("assistant", calls=(ToolCall("call1", "note", '{"text": "milk"}'),)),
    Message("tool", "Saved.", call_id="call1"),
)


def template(call="", reasoning="", opened="", tools="{{ tools | tojson if tools }}"):
    """`call` and `reasoning` are Jinja, where `f` is the function that was called and `r` the reasoning."""
    return (
        tools + "{% for m in messages %}[{{ m.role }}] "
        "{% set r = m.reasoning_content %}{% if r %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}[end]{% endfor %}"
        "{% if add_generation_prompt %}[assistant] " + opened + "{% endif %}"
    )


def each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


class Model:
    def __init__(self, source, *tokens):
        self.renderer = Renderer(Template(source))
        special = {text: SpecialToken(id, text, "control") for id, text in enumerate(tokens)}
        self.syntax = ReplySyntax(self.renderer, VocabularyInfo(len(special), special))

    def ask(self, messages=(ASK,), **options):
        request = ChatRequest(messages=messages, **options)
        adapted = self.syntax.adapt(request)
        self.prompt = self.renderer.render(adapted)
        self.warnings = [notice.code for notice in adapted.notices]
        return self.syntax.reply_shape(request, self.prompt)[0]


@pytest.mark.parametrize(
    ("format", "call"),
    [
        ("Hermes", "<tool_call>{{ f | tojson }}</tool_call>"),
        (
            "Qwen XML",
            "<tool_call><function={{ f.name }}>"
            + each("<parameter={{ k }}>{{ v }}</parameter>")
            + "</function></tool_call>",
        ),
        (
            "GLM",
            "<tool_call>{{ f.name }}"
            + each("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
            + "</tool_call>",
        ),
        ("Llama 3", "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
        ("Mistral list", "[TOOL_CALLS][{{ f | tojson }}]"),
        ("Mistral", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ("Gemma 4", "<|tool_call>call:{{ f.name }}{{ '{' }}" + each('{{ k }}:<|"|>{{ v }}<|"|>') + "}<tool_call|>"),
        ("LFM", "<|tool_call_start|>[{{ f.name }}(" + each("{{ k }}={{ v | tojson }}") + ")]<|tool_call_end|>"),
        ("harmony", "to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"),
    ],
)
def test_the_format_comes_from_the_template(format, call):
    model = Model(template(call))
    model.ask(HISTORY, tools=(NOTE,))
    assert (model.syntax.tools.format.name, model.syntax.tools.lists_tools, model.warnings) == (format, True, [])


@pytest.mark.parametrize("source", [CHATML, template("@@{{ f.name }} with {{ f.arguments | tojson }}")])
def test_no_format_or_an_unknown_one_gets_the_generic_prompt(source):
    model = Model(source)
    expected = model.ask((Message("system", "Be brief."), *HISTORY), tools=(NOTE,))
    call = '<tool_call>\n{"name": "note", "arguments": {"text": "milk"}}\n</tool_call>'
    assert model.warnings == ["generic_tool_prompt"]
    assert model.prompt.count("Save a note") == 1
    assert all(text in model.prompt for text in ("Be brief.", call, "<tool_response>\nSaved."))
    assert parse(expected, call).calls == [("note", {"text": "milk"})]


def test_a_template_that_writes_calls_but_lists_no_tools_is_prompted_in_its_own_format():
    model = Model(template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", tools=""))
    model.ask(tools=(NOTE,))
    assert "Save a note" in model.prompt and "[TOOL_CALLS]tool_name[ARGS]" in model.prompt


def test_a_template_that_only_lists_tools_gets_the_format_of_its_vocabulary():
    model = Model(template(), "<|tool_call_start|>")
    model.ask(HISTORY, tools=(NOTE,))
    assert '<|tool_call_start|>[note(text="milk")]' in model.prompt and not model.warnings


@pytest.mark.parametrize("source", [AGENT, CHATML])
def test_tool_choice_none_hides_the_tools_and_keeps_the_history(source):
    model = Model(source)
    expected = model.ask(HISTORY, tools=(NOTE,), tool_choice="none")
    assert "Save a note" not in model.prompt and "milk" in model.prompt and "Saved." in model.prompt
    assert not expected.tools and not expected.grammar


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": (NOTE,), "tool_choice": "required", "required_tool": "erase"}, "tool_choice"),
        ({"tools": (NOTE, NOTE)}, "tools"),
        ({"tools": (NOTE,), "gbnf": 'root ::= "a"'}, "grammar"),
        ({"schema": {}, "gbnf": 'root ::= "a"'}, "grammar"),
    ],
)
def test_requests_that_contradict_themselves_are_refused(options, param):
    with pytest.raises(InvalidRequest) as refusal:
        Model(AGENT).ask(**options)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        (Model(CHATML), None),
        (Model(CHATML, "</think>"), ThinkingBlock("<think>", "</think>", token=0)),
        (Model(template(opened="<think>\n")), ThinkingBlock("<think>", "</think>", starts_inside=True)),
        (Model(template(opened="<think></think>")), ThinkingBlock("<think>", "</think>")),
        (Model(template(reasoning="<ponder>\n{{ r }}</ponder>")), ThinkingBlock("<ponder>", "</ponder>")),
        (Model(template(reasoning="[THINK]{{ r }}[/THINK]")), ThinkingBlock("[THINK]", "[/THINK]")),
    ],
)
def test_the_reasoning_delimiters_come_from_the_template(model, thinking):
    found = model.ask().thinking
    assert (found and replace(found, before_closer="", after_closer="")) == thinking


HARMONY_THOUGHT = "<|channel|>analysis<|message|>{{ r }}<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("source", "tools", "around"),
    [
        (template(reasoning="<think>\n{{ r }}\n</think>\n\n{{ '' }}"), (), ("\n", "\n\n")),
        (template(reasoning="[THINK]{{ r }}[/THINK]"), (), ("", "")),
        (template(opened="{{ '<think>\n\n</think>\n' if enable_thinking is false }}"), (), ("\n", "\n")),
        (template(opened="<think>\n"), (), ("\n", "\n\n")),
        (template(reasoning=HARMONY_THOUGHT), (), ("", "<|channel|>final<|message|>")),
        (template(reasoning=HARMONY_THOUGHT), (NOTE,), ("", "")),
    ],
)
def test_a_budget_closes_the_reasoning_as_the_template_does(source, tools, around):
    thinking = Model(source).ask(tools=tools, reasoning_budget=9).thinking
    assert (thinking.before_closer, thinking.after_closer) == around


def test_a_schema_follows_the_header_of_the_final_channel():
    source = template(reasoning="<|channel|>analysis<|message|>{{ r }}<|end|><|channel|>final<|message|>")
    assert Model(source).ask(schema={}).grammar.lead == "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("options", "shown", "budget"),
    [
        ({}, "/", None),
        ({"reasoning_effort": "low"}, "True/low", None),
        ({"reasoning_effort": "none"}, "False/", 0),
        ({"reasoning_budget": 50}, "True/", 50),
        ({"reasoning_budget": 0}, "False/", 0),
        ({"reasoning_effort": "high", "template_variables": {"enable_thinking": False}}, "False/high", 0),
    ],
)
def test_reasoning_settings_reach_the_template(options, shown, budget):
    model = Model(template(tools="{{ enable_thinking }}/{{ reasoning_effort }}", opened="<think>"))
    assert model.ask(**options).thinking.budget == budget
    assert model.prompt.startswith(f"{shown}[user]")


def test_a_model_without_reasoning_says_so():
    model = Model(CHATML)
    model.ask(reasoning_effort="high")
    assert model.warnings == ["reasoning_unsupported"]


@pytest.mark.parametrize(
    ("last", "ending", "parsed"),
    [
        (Message("assistant", "It is"), "It is", Parsed(" so</think>Four.")),
        (Message("assistant", "<think>It is"), "<think>It is", Parsed("Four.", " so")),
        (Message("assistant", reasoning="It is"), "<think>\nIt is", Parsed("Four.", " so")),
    ],
)
def test_a_continued_message_goes_on_where_it_was(last, ending, parsed):
    expected = Model(AGENT).syntax.reply_shape(ChatRequest(messages=(ASK, last), continue_last=True), ending)[0]
    assert parse(expected, " so</think>Four.") == parsed


def test_a_completion_is_constrained_but_not_parsed():
    expected = chat_format(model_info(AGENT)).prepare(CompletionRequest(prompts=(), gbnf='root ::= "a"')).shape
    assert expected.grammar.gbnf and parse(expected, " <think>a</think>").text == " <think>a</think>"
