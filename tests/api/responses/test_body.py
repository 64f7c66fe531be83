import pytest

from llamaserve.api.responses.body import ResponsesBody
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import Message, ToolCall

FILE = {"type": "input_file", "file_id": "f"}
A, B = {"type": "function", "name": "a"}, {"type": "function", "name": "b"}


def request(**fields):
    return ResponsesBody.parse({"input": "Hi", **fields}).to_request()


def test_what_codex_sends():
    made = request(
        instructions="You code.",
        input=[
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it"}]},
            {"type": "function_call", "call_id": "1", "namespace": "mcp__git__", "name": "log", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "+é"},
            {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "none"}]},
            {"type": "custom_tool_call_output", "call_id": "2", "output": "ok"},
        ],
        tools=[],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning=None,
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
    )
    calls = (ToolCall("1", "mcp__git__log", "{}"), ToolCall("2", "apply_patch", '{"input": "+é"}'))
    assert made.messages == (
        Message("system", "You code."),
        Message("developer", "Rules"),
        Message("user", "Fix it"),
        Message("assistant", "On it", "Hm", calls),
        Message("tool", "none", call_id="1"),
        Message("tool", "ok", call_id="2"),
    )
    assert (made.most_calls, made.notices) == (1, ())


def test_a_custom_tools_grammar_is_shown_with_a_warning():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    made = request(tools=[{"type": "custom", "name": "c", "description": "Does it.", "format": grammar}])
    assert made.tools[0].description == 'Does it.\n\n`input` follows this lark grammar:\nstart: "x"'
    assert "not enforced" in made.notices[0].message


def test_an_input_item_may_add_and_redefine_tools():
    added = {"type": "additional_tools", "role": "developer", "tools": [A | {"description": "New"}, B]}
    made = request(tools=[A], input=[added, {"role": "user", "content": "Hi"}])
    assert [(tool.name, tool.description) for tool in made.tools] == [("a", "New"), ("b", "")]
    assert (made.messages, made.notices) == ((Message("user", "Hi"),), ())


def test_tool_choices():
    assert request(tools=[A, B], tool_choice=B).required_tool == "b"
    allowed = request(tools=[A, B], tool_choice={"type": "allowed_tools", "mode": "required", "tools": [B]})
    assert ([tool.name for tool in allowed.tools], allowed.tool_choice) == (["b"], "required")


def test_a_text_format_is_the_schema():
    assert request(text={"format": {"type": "json_schema", "name": "n", "schema": {"const": 1}}}).schema == {"const": 1}


@pytest.mark.parametrize(
    "item", [{"type": "function_call_output", "call_id": "1", "output": [FILE]}, {"type": "web_search_call"}]
)
def test_history_that_cant_be_read_is_left_out_with_a_warning(item):
    made = request(input=[{"role": "user", "content": "Hi"}, item])
    assert [notice.code for notice in made.notices] == ["ignored_content"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": [{"role": "user", "content": [FILE]}]}, "input[0].content[0]", "no files"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
            "input[0].content[0]",
            "no files",
        ),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "required"),
        ({"tools": [{"type": "function", "function": A}]}, "tools[0]", "beside its `type`"),
        ({"tools": [A, A | {"type": "custom"}]}, "tools", "Two tools"),
        ({"tools": [A], "tool_choice": {"type": "allowed_tools", "tools": [B]}}, "tool_choice", "not in `tools`"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
    ],
)
def test_refusals_name_the_field_and_the_fix(fields, param, words):
    with pytest.raises(InvalidRequest, match=words) as raised:
        request(**fields)
    assert raised.value.param == param
