import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamaserve.chat.parsing.channels import CHANNELS
from llamaserve.chat.parsing.parser import ReplyParser, ReplyShape
from llamaserve.chat.rendering.tool_prompt import write_calls
from llamaserve.core.events import ArgumentsDelta, TextDelta
from llamaserve.core.jobs import Grammar, ThinkingBlock
from llamaserve.core.requests import ToolCall
from tests.support.properties import damaged, seeded
from tests.support.replies import FORMAT, Parsed, deltas_of, parse, parse_pieces

NOTE = {"properties": {"text": {"type": "string"}, "count": {"type": "integer"}, "extra": {"type": "object"}}}
TOOLS = {"note": NOTE, "note_all": {}}
THINK = ThinkingBlock("<think>", "</think>")
CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>'


def shape(format="Hermes", **options):
    return ReplyShape(**{"format": FORMAT[format], "tools": TOOLS, "thinking": THINK, **options})


def channels(sign):
    return next(c for c in CHANNELS if any(sign in marker for marker in c.markers))


HARMONY = shape(
    "harmony",
    channels=channels("analysis"),
    thinking=ThinkingBlock("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("Hermes", '<tool_call>{"arguments":{"text":"7","count":2},"name":"note"}</tool_call>'),
        ("Hermes", r'<tool_call>{"name": "note", "arguments": "{\"text\": \"7\", \"count\": 2}"}'),
        ("Hermes", "<tool_call>{'name': 'note', 'arguments': {'text': '7', count: 2,}}</tool_c"),
        (
            "Qwen XML",
            "<tool_call>\n<function=note>\n<parameter=text>\n7\n</parameter>\n"
            "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        ("Qwen XML", "<function=note><parameter=text>7</parameter><parameter=count>2</parameter></function>"),
        ("Llama 3", '{"type": "function", "name": "note", "parameters": {"text": "7", "count": 2}}'),
        ("Llama 3", '<|python_tag|>{"name": "note", "parameters": {"text": "7", "count": 2}}'),
        ("Mistral list", '[TOOL_CALLS] [{"name": "note", "arguments": {"text": "7", "count": 2}, "id": "abc"}]'),
        ("Mistral", '[TOOL_CALLS]note[ARGS]{"text": "7", "count": 2}'),
        ("Mistral", '[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{"text": "7", "count": 2}'),
        (
            "GLM",
            "<tool_call>note\n<arg_key>text</arg_key><arg_value>7</arg_value>"
            "<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        ),
        ("Gemma 4", '<|tool_call>call:note{count:2,text:<|"|>7<|"|>}<tool_call|>'),
        (
            "DeepSeek V3.1",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{"text": "7", "count": 2}'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        ("Granite 3", '<|tool_call|>[{"name": "note", "arguments": {"text": "7", "count": 2}}]'),
        ("Nemotron", '<TOOLCALL>[{"name": "note", "arguments": {"text": "7", "count": 2}}]\n</TOOLCALL>'),
        ("LFM", "<|tool_call_start|>[note(text='7', count=2)]<|tool_call_end|>"),
        ("LFM", "<|tool_call_start|> [note(text='7', count=2)] <|tool_call_end|>"),
        ("LFM", " <|tool_call_start|>\n[ note(text='7', count=2) ]\n<|tool_call_end|>"),
        ("Apertus", '<|tools_prefix|> [{"note": {"text": "7", "count": 2}}]'),
        ("Gemma 4", '<|tool_call>\ncall:note{text:<|"|>7<|"|>,count:2}<tool_call|>'),
        ("Mistral", '[TOOL_CALLS] note[ARGS]{"text": "7", "count": 2}'),
        ("harmony", '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text":"7","count":2}'),
        ("harmony", ' to=functions.note<|channel|>analysis code<|message|>{"text":"7","count":2}'),
        (
            "MiniCPM",
            '<function name="note"><param name="text"><![CDATA[7]]></param><param name="count">2</param></function>',
        ),
    ],
)
def test_reads_calls_as_models_write_them(format, text):
    parsed = parse(shape(format), text)
    assert (parsed.calls, parsed.text, parsed.warnings) == ([("note", {"text": "7", "count": 2})], "", [])


awkward = st.lists(
    st.sampled_from(
        ["</tool_call>", "</parameter>", "</arg_value>", '"', "'", "\\", "\n", " ", "}", "null", "12", "月"]
    )
).map(lambda parts: "".join(parts) + ".")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a\"\\\n}],:'", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
arguments = st.fixed_dictionaries(
    {}, optional={"text": awkward, "count": st.integers(), "extra": st.fixed_dictionaries({"key": values})}
)


def cut(text, data):
    places = sorted(data.draw(st.sets(st.integers(0, len(text)))))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


@pytest.mark.parametrize("format", FORMAT)
@seeded(25)
@given(arguments, st.data())
def test_written_calls_come_back_from_any_split(format, arguments, data):
    if "</arg_value></tool_call>" in "".join(arguments.get("text", "").split()):
        arguments["text"] = ""  # this is how a GLM call ends, so no reader can tell it from the end
    calls = [ToolCall("1", "note", json.dumps(arguments)), ToolCall("2", "note_all", "{}")]
    parsed = parse_pieces(shape(format), cut("<think>Hmm.</think>\n" + write_calls(FORMAT[format], calls), data))
    assert (parsed.reasoning, parsed.text, parsed.calls) == ("Hmm.", "", [("note", arguments), ("note_all", {})])


@pytest.mark.parametrize("format", FORMAT)
@seeded(25)
@given(st.data(), st.booleans())
def test_any_split_of_any_text_gives_the_same_result(format, data, cut_short):
    call = write_calls(FORMAT[format], [ToolCall("1", "note", '{"text": "a text that is long enough", "count": 2}')])
    stumps = st.integers(0, len(call)).map(lambda end: call[:end])
    words = st.sampled_from([*sorted(FORMAT[format].markers), call, "<think>", "</think>", *' \n{}"\\a'])
    text = "".join(data.draw(st.lists(words | stumps, max_size=8)))
    assert parse_pieces(shape(format), cut(text, data), cut_short) == parse(shape(format), text, cut_short)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMAT)
@seeded(15)
@given(arguments, st.data(), st.booleans(), st.sampled_from([None, 1]))
def test_a_damaged_call_gives_valid_arguments_or_a_warning_and_loses_no_text(format, arguments, data, thinks, most):
    written = write_calls(FORMAT[format], [ToolCall("1", "note", json.dumps(arguments))] * 2)
    fragments = [
        *sorted(FORMAT[format].markers),
        "</think>",
        "\\u",
        "\\ud83d",
        "1e999",
        "note",
        *" \n\0{}[]()\"'\\:=,月",
    ]
    text = data.draw(damaged(written, fragments))
    reply = shape(format, thinking=replace(THINK, starts_inside=True) if thinks else None, most_calls=most)
    parsed = parse(reply, text)
    assert parse_pieces(reply, cut(text, data)) == parsed
    if "malformed_tool_call" not in parsed.warnings:
        assert all(name in TOOLS and isinstance(values, dict) for name, values in parsed.calls)
    if not parsed.raw_calls:
        kept = parsed.reasoning + parsed.text
        assert without_markers(kept, format) == without_markers(text, format)
    parser = ReplyParser(reply)
    list(deltas_of(parser, reply.thinking, [text], cut_short=False))
    assert all(notice.code == "schema_mismatch" for notice in parser.mismatches())


def without_markers(text, format):
    """Stray closers and the space around them may be dropped."""
    closers = "|".join(map(re.escape, ["</think>", *sorted(FORMAT[format].closers)]))
    text = "".join(text.split())
    while text != (text := re.sub(closers, "", text)):
        pass
    return text


@pytest.mark.parametrize("text", ["  two spaces\n\n\tand a tab \n", "\n<thin", "a <think>b</think> c", "x <tool_", " "])
def test_plain_text_is_unchanged(text):
    assert parse(shape(), text) == parse(ReplyShape(), text) == Parsed(text)


def test_text_around_calls_is_kept():
    parsed = parse(shape(), f"Let me see.\n\n{CALL}\n{CALL}\n")
    assert (parsed.text, len(parsed.calls)) == ("Let me see.", 2)
    assert parse(shape(), f"{CALL}\nDone.").text == "Done."


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("Hermes", "Write <tool_call> and then JSON. </tool_call>"),
        ("Hermes", '<tool_call>\n{"name": "note", "arguments": {"text": oops}}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "erase", "arguments": {}}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "note", "arguments": [1]}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "note", "arguments": {"text": "a'),
        ("Hermes", '<tool_call>{"arguments": {"a": ' + "[" * 5000),
        ("GLM", "<tool_call>notebook</tool_call>"),
        ("Mistral list", "[TOOL_CALLS][]"),
    ],
)
def test_a_call_that_does_not_parse_is_content(format, text):
    assert parse(shape(format), text) == Parsed(text, warnings=["malformed_tool_call"])


def test_a_long_call_that_breaks_after_it_was_announced_is_content_too():
    text = '<tool_call>{"name": "note", "arguments": {"text": "' + "long " * 10 + '" oops}}</tool_call>'
    parsed = parse(shape(), text)
    assert (parsed.text, parsed.warnings) == (text, ["malformed_tool_call"])


@pytest.mark.parametrize("text", ['{"name": "Ada", "age": 36}', '{"a": 1}', 'As in {"name": "note", "parameters": {}}'])
def test_json_that_is_no_bare_call_is_content(text):
    assert parse(shape("Llama 3"), text) == Parsed(text)


def test_a_call_cut_short_arrives_as_far_as_it_got():
    assert parse(shape(), CALL[:49], cut_short=True) == Parsed(raw_calls=[["note", '{"text"']])
    assert parse(shape(), CALL[:18], cut_short=True) == Parsed(CALL[:18])


def test_calls_are_text_where_no_tools_are_offered():
    assert parse(shape(tools={}), CALL) == Parsed(CALL)


def test_only_the_first_call_is_sent_when_parallel_calls_are_off():
    parsed = parse(shape(most_calls=1), CALL + CALL)
    assert (len(parsed.calls), parsed.text, parsed.warnings) == (1, "", ["surplus_tool_calls"])


@pytest.mark.parametrize("format", FORMAT)
def test_long_arguments_stream(format):
    head, _ = write_calls(FORMAT[format], [ToolCall("1", "note", '{"text": "HERE"}')]).split("HERE")
    parser = ReplyParser(shape(format))
    parser.feed(head + "word " * 10)
    assert parser.feed("more") == [ArgumentsDelta(0, 0, "more")]


def test_text_streams():
    assert ReplyParser(shape(), choice=3).feed("Hi") == [TextDelta(3, "Hi")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nothing", "nothing"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "12", "12"),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/properties/value"}, "12", 12),
        ({"allOf": [{"$ref": "#/properties/value"}] * 1000}, "a", "a"),
        ({"type": {"not": "valid"}, "enum": 3}, "[1]", [1]),
    ],
)
def test_tagged_text_takes_its_type_from_the_schema(schema, text, value):
    tools = {"set": {"properties": {"value": schema}, "$defs": {"code": {"type": "string"}}}}
    call = f"<tool_call>\n<function=set>\n<parameter=value>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parse(shape("Qwen XML", tools=tools), call).calls == [("set", {"value": value})]


@pytest.mark.parametrize(
    ("written", "value"), [(r"\u00e9\n", "é\n"), ("raw\nbreak", "raw\nbreak"), (r"\d+ C:\users", r"\d+ C:\users")]
)
def test_strings_become_valid_json(written, value):
    assert parse(shape(), CALL.replace('"a"', f'"{written}"')).calls == [("note", {"text": value})]


def test_reasoning_is_set_apart_and_a_call_in_it_is_no_call():
    assert parse(shape(), f"\n<think>\nMaybe {CALL}\n</think>\n\n    code") == Parsed("    code", f"Maybe {CALL}")


@pytest.mark.parametrize("text", ["Hmm.\n</think> Four.", "<think>\nHmm.</think>Four."])
def test_the_template_may_have_opened_the_reasoning(text):
    assert parse(shape(thinking=replace(THINK, starts_inside=True)), text) == Parsed("Four.", "Hmm.")


def test_reasoning_that_never_closes_is_all_reasoning():
    assert parse(shape(), "<think>Hmm </thi", cut_short=True) == Parsed(reasoning="Hmm </thi")


def test_harmony_channels():
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    assert parse(HARMONY, f"{thought}<|channel|>final<|message|>Four.") == Parsed("Four.", "Hmm.")
    for header in ("final <|constrain|>JSON", "final json", "commentary<|constrain|> json"):
        assert parse(HARMONY, f"<|channel|>{header}<|message|>4") == Parsed("4")
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    parsed = parse(HARMONY, f"{thought}{preamble}{thought}<|channel|>commentary to=functions.note<|message|>{{}}")
    assert parsed == Parsed("One moment.", "Hmm.Hmm.", [["note", "{}"]])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.note<|channel|>commentary",
        "<|channel|>commentary to=functions.note<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.note json <|channel|>commentary json",
        "<|channel|>commentary<|channel|>commentary to=functions.note",
        " to=functions.note<|channel|>commentary<|channel|>analysis",
        " to=functions.note<|channel|>commentary to=functions.note <|constrain|>json",
    ],
)
def test_a_harmony_call_whose_header_repeats_itself(header):
    assert parse(HARMONY, header + '<|message|>{"text": "a"}') == Parsed(raw_calls=[["note", '{"text": "a"}']])


def test_a_harmony_header_that_names_two_channels_means_the_second():
    thought = "<|channel|>commentary to=assistant<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    assert parse(HARMONY, f"{thought}<|channel|>final<|channel|>final<|message|>Four.") == Parsed("Four.", "Hmm.")


def test_a_harmony_call_of_a_longer_name_is_not_taken_for_an_offered_tool():
    parsed = parse(HARMONY, "<|channel|>commentary to=functions.notebook<|message|>{}")
    assert (parsed.calls, parsed.warnings) == ([], ["malformed_tool_call"])


def test_tags_around_an_answer_are_dropped_only_after_reasoning():
    granite = shape(channels=channels("<response>"))
    assert parse(granite, "<think>Hmm.</think><response>Four.</response>") == Parsed("Four.", "Hmm.")
    assert parse(granite, "<response>Four.</response>").text == "<response>Four.</response>"


def test_markers_in_a_constrained_answer_are_data():
    answer = json.dumps({"example": "<tool_call>{'name': 'note'}</tool_call>"})
    assert parse(shape(grammar=Grammar(), is_json=True), f"<think></think>\n {answer}") == Parsed(answer)
