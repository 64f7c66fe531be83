"""Ways in which servers fail agents, each as a scripted model."""

import json

from gguf import TokenType

from tests.acceptance.cases import NOTE, trimmed, user
from tests.acceptance.runner import Case, as_json
from tests.support.puppet import Puppet
from tests.support.scripts import AGENT, CHATML, agent, chatml

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
HERMES_CALL = AGENT[
    AGENT.index('{{- \'<tool_call>\\n{"name": "\' + c') : AGENT.index("{% endfor %}\n{%- endif %}{{ '<|im_end")
]
XML_CALL = r"""{{- '<tool_call>\n<function=' + c.function.name + '>\n' }}{% for k, v in c.function.arguments.items() %}
{{- '<parameter=' + k + '>\n' ~ v ~ '\n</parameter>\n' }}{% endfor %}{{ '</function>\n</tool_call>' }}"""
PYTHON_CALL = r"""{{- '<|tool_call_start|>[' + c.function.name + '(' }}{% for k, v in c.function.arguments.items() %}
{{- k }}={{ v | tojson }}{% endfor %}{{ ')]<|tool_call_end|>' }}"""
THINK_TOKENS = dict.fromkeys(["<think>", "</think>"], TokenType.USER_DEFINED)
ONE_CALL = {"parallel_tool_calls": False, "max_tokens": 200}


def with_calls(call, *script, opened=""):
    template = AGENT.replace(HERMES_CALL, call).replace("OPENED", opened)
    return Puppet(script, template, ["<|im_start|>", *THINK_TOKENS], THINK_TOKENS, eos="<|im_end|>")


def thinker(*script):
    return with_calls(HERMES_CALL, "<think>", *script, opened="<think>")


def xml(name, *script):
    return with_calls(XML_CALL, "<tool_call>", f"\n<function={name}>\n", *script)


def shape(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def tool(name, parameters, **more):
    return {"tools": [{"type": "function", "function": {"name": name, "parameters": parameters, **more}}]}


def schema(definition):
    return {"json_schema": definition | {"additionalProperties": False}, "max_tokens": 60}


def after_a_call(arguments='{"text": "a"}'):
    call = {"id": "1", "type": "function", "function": {"name": "note", "arguments": arguments}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "Saved."}]
    return NOTE | {"messages": [*user("Take a note"), *turns]}


def continuing(**message):
    return {"messages": [*user("Go on"), {"role": "assistant", **message}], "continue_final_message": True}


def says(text, **more):
    return {"content": trimmed(text), "calls": [], "finish": "stop", **more}


def gives(value, before=""):
    return {"content": lambda text: as_json(before + text) == value, "calls": [], "finish": "stop"}


def calls(name, *arguments, **more):
    return {"calls": [(name, each) for each in arguments], "content": trimmed(""), "finish": "tool_calls", **more}


ORDER = tool("order", shape(size={"enum": ["small"]}))
SAVE = tool("save", shape(path=TEXT, body=TEXT))
OPEN = '<tool_call>\n{"name": "order", "arguments": '
SMALL = {"size": "small"}
NOTED = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}'

CASES = [
    Case("held", "wrong-value", agent(OPEN + '{"size": "', "huge", '"}}'), calls("order", SMALL), ORDER | ONE_CALL),
    Case("held", "wrapped", agent(OPEN + "{", '"properties": {'), calls("order", SMALL), ORDER | ONE_CALL),
    Case("held", "all-in-one-token", agent(OPEN + '{"size": 3}}'), calls("order", SMALL), ORDER | ONE_CALL),
    Case("held", "ends-in-mid-call", agent(OPEN + '{"size"'), calls("order", SMALL), ORDER | ONE_CALL),
    Case("held", "unknown-tool", agent("<tool_call>\n", '{"name": "', 'buy"'), calls("order", SMALL), ORDER | ONE_CALL),
    Case(
        "held",
        "bare-object",
        chatml('{"name": "order", "arguments": {"size": ', "3}}"),
        calls("order", SMALL),
        ORDER | ONE_CALL,
    ),
    Case(
        "held",
        "second-call",
        agent(OPEN + '{"size": "small"}}\n</tool_call>\n<tool', '_call>{"name": "order", "arguments": {"size": "', "x"),
        calls("order", SMALL, SMALL),
        ORDER | {"max_tool_calls": 2, "max_tokens": 200},
    ),
    Case("held", "tags", xml("order", "<parameter=size>\n", "huge"), calls("order", SMALL), ORDER | ONE_CALL),
    Case("held", "after-thinking", thinker("Hm", "</think>", OPEN + "{", "}"), calls("order", SMALL), ORDER | ONE_CALL),
    Case(
        "free",
        "own-order-and-spacing",
        agent("<tool_call>", '{"arguments":{\n  "body":"two\nlines",', "\n  'path':'a',}", ',"name":"save"}'),
        calls("save", {"path": "a", "body": "two\nlines"}, completion_tokens=5),
        SAVE,
    ),
    Case("free", "quoted-tag", agent("Write ", "<tool_call>", " first."), says("Write <tool_call> first."), ORDER),
    Case("free", "other-json", chatml('{"name": "order", ', '"age": 3}'), gives({"name": "order", "age": 3}), ORDER),
    Case("free", "quoted-in-thinking", thinker(OPEN, "{}}", "</think>", "No."), says("No."), ORDER),
    Case(
        "free",
        "tag-inside-text",
        xml("note", "<parameter=text>\n", "a </parameter> b", "\n</parameter>\n</function>"),
        calls("note", {"text": "a </parameter> b"}),
        NOTE,
    ),
    Case(
        "closing",
        "closers-dropped",
        xml("save", "<parameter=path>\na\n", "<parameter=body>\nhi\n", "</function>\n", "</tool_call>"),
        calls("save", {"path": "a", "body": "hi"}),
        SAVE,
    ),
    Case(
        "closing",
        "empty-tags",
        xml("find", "<parameter=a>\n</parameter>\n", "<parameter=b></parameter>\n", "</function>"),
        calls("find", {"a": None}),
        tool("find", shape(["a"], a={"type": ["integer", "null"]}, b=WHOLE)),
    ),
    Case("closing", "brace-dropped", agent(NOTED[:-1], "\n</tool_call>"), calls("note", {"text": "a"}), NOTE),
    Case("closing", "too-many", agent(NOTED, "}\n</tool_call>", "</tool_call>"), calls("note", {"text": "a"}), NOTE),
    Case("closing", "closer-alone", agent("Saved.", "\n</tool_call>"), says("Saved."), after_a_call()),
    Case("closing", "call-ends-thinking", thinker("Hm. ", NOTED), calls("note", {"text": "a"}, reasoning="Hm."), NOTE),
    Case("closing", "bad-call-in-thinking", thinker(OPEN, "{}}"), says(""), ORDER),
    Case(
        "closing", "stray-thought-closer", with_calls(HERMES_CALL, "Yes.\n", "</think>", "Four."), says("Yes.\nFour.")
    ),
    Case(
        "closing",
        "spelled-thought-closer",
        thinker("A ", "</", "think>", " B", "</think>", "Four."),
        says("Four.", reasoning="A </think> B"),
    ),
    Case(
        "closing",
        "spelled-closer-before-a-schema",
        thinker("A ", "</", "think>", " B", "</think>", '{"n": 4}'),
        gives({"n": 4}) | {"reasoning": "A </think> B"},
        schema(shape(n={"const": 4})),
    ),
    Case(
        "closing",
        "stop-inside-call",
        agent(NOTED[:-3], "\\n", "END", '"}}', "\n</tool_call>"),
        calls("note", {"text": "a\nEND"}),
        NOTE | {"stop": ["END"]},
    ),
    Case(
        "closing",
        "tuple",
        with_calls(PYTHON_CALL, "<|tool_call_start|>", "[crop(at=(3, 4))]", "<|tool_call_end|>"),
        calls("crop", {"at": [3, 4]}),
        tool("crop", shape(at={"type": "array", "items": WHOLE})),
    ),
    Case(
        "answer",
        "prose-after-a-result",
        agent("It is saved.", "<tool_call>"),
        gives({"ok": True}),
        after_a_call() | schema(shape(ok={"const": True})),
    ),
    Case(
        "answer",
        "call-after-a-result",
        agent(NOTED, "\n</tool_call>"),
        calls("note", {"text": "a"}),
        after_a_call() | schema(shape(ok={"const": True})),
    ),
    Case(
        "answer",
        "schema-after-prefill",
        chatml(" 4}"),
        gives({"n": 4}, before='{\n  "n":'),
        schema(shape(n={"const": 4})) | continuing(content='{\n  "n":'),
    ),
    Case("answer", "escape", chatml("caf", "\\u00", "e9", '"}'), gives({"at": "café"}), schema(shape(at=TEXT))),
    Case(
        "answer",
        "no-key-left",
        chatml("7", ","),
        gives({"n": 7}),
        schema(shape(n={"const": 7}) | {"patternProperties": {"^n$": WHOLE}}),
    ),
    Case("answer", "gbnf-token", chatml("ab"), says("ab"), {"grammar": 'root ::= "a" <[98]>', "max_tokens": 30}),
    Case("history", "half-a-character", agent("Fine."), says("Fine."), after_a_call(json.dumps({"text": "\ud83d"}))),
    Case(
        "history",
        "reasoning-goes-on",
        chatml("more", "</think>", "Four.", template="{# </think> #}" + CHATML),
        says("Four.", reasoning="more", prompt_tokens=lambda n: n > 100),
        continuing(reasoning_content="r" * 100),
    ),
    *(
        Case("switch", f"off-{index}", thinker("Hm", "</think>", "Four."), says("Four.", reasoning=""), switch)
        for index, switch in enumerate(
            [
                {"thinking": {"type": "disabled"}},
                {"think": False},
                {"thinking_budget": 0},
                {"chat_template_kwargs": {"enable_thinking": "false"}},
            ]
        )
    ),
]
