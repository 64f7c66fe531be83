import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import Message, ToolCall

DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}


def request(*turns, **fields):
    messages = [{"role": role, "content": content} for role, content in turns or [("user", "Hi")]]
    return MessagesBody.parse({"messages": messages, **fields}).to_request()


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_what_claude_code_sends():
    made = request(
        ("user", [text("Read it")]),
        ("system", "A reminder"),
        (
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                text("Reading"),
                {"type": "tool_use", "id": "a", "name": "Read", "input": {"path": "é"}},
            ],
        ),
        ("user", [{"type": "tool_result", "tool_use_id": "a", "content": "No file", "is_error": True}, text("Go on")]),
        system=[text("You code."), text("Be brief.")],
        thinking={"type": "adaptive"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        metadata={"user_id": "u"},
    )
    assert made.messages == (
        Message("system", "You code.\nBe brief."),
        Message("user", "Read it"),
        Message("system", "A reminder"),
        Message("assistant", "Reading", "Hm", (ToolCall("a", "Read", '{"path": "é"}'),)),
        Message("tool", "Error: No file", call_id="a"),
        Message("user", "Go on"),
    )
    assert (made.reasoning_effort, made.template_variables, made.notices) == ("high", {}, ())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required", "required_tool": None}),
        ({"tool_choice": {"type": "tool", "name": "f"}}, {"tool_choice": "required", "required_tool": "f"}),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"most_calls": 1}),
        ({"thinking": {"type": "disabled"}}, {"template_variables": {"enable_thinking": False}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning_budget": 9}),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": 1}}}}, {"schema": {"const": 1}}),
    ],
)
def test_options(fields, expected):
    made = request(**fields)
    assert {name: getattr(made, name) for name in expected} == expected


def test_a_last_assistant_turn_is_continued():
    assert request(("user", "Count"), ("assistant", "1, 2")).continue_last
    assert not request(("user", "Count")).continue_last


def test_a_users_document_without_data_is_refused():
    with pytest.raises(InvalidRequest, match="no data") as raised:
        request(("user", [text("See"), DOCUMENT]))
    assert raised.value.param == "messages[0].content[1]"


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_result", "tool_use_id": "a", "content": [DOCUMENT]},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"error_code": "unavailable"}},
    ],
)
def test_history_that_cant_be_read_is_left_out_with_a_warning(block):
    assert [notice.code for notice in request(("user", [block, block])).notices] == ["ignored_content"]


def test_a_block_whose_type_is_null_is_text():
    assert request(("user", [{"type": None, "text": "Hi"}])).messages == (Message("user", "Hi"),)


def test_a_users_search_result_is_read_as_text():
    found = {"type": "search_result", "title": "Menu", "source": "wiki", "content": [text("Soup")]}
    made = request(("user", [found, text("What is there?")]))
    assert (made.messages, made.notices) == ((Message("user", "Menu\nwiki\nSoup\nWhat is there?"),), ())
