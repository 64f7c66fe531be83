import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.fields.messages import ChatMessage
from llamaserve.api.openai.chat import ChatBody
from llamaserve.core.errors import InvalidRequest

REFERENCE = {"type": "tool_reference"}


@pytest.mark.parametrize(
    ("body", "role", "part"),
    [
        (ChatBody, "tool", REFERENCE | {"name": "buy"}),
        (MessagesBody, "user", {"type": "tool_result", "content": [REFERENCE | {"tool_name": "buy"}]}),
    ],
)
def test_a_tool_reference_is_read_as_the_tool_s_name(body, role, part):
    request = body.parse({"messages": [{"role": role, "content": [part]}]}).to_request()
    assert [(message.role, message.content) for message in request.messages] == [("tool", "buy")]
    assert not request.notices


def test_the_older_function_call_stays_in_the_history():
    [call] = ChatMessage.parse({"role": "assistant", "function_call": {"name": "f"}}).to_message().calls
    assert (call.name, call.arguments) == ("f", "{}")


@pytest.mark.parametrize(
    ("part", "reason"),
    [({"image_url": {}}, "no `text`"), ({"type": "smell"}, "type 'smell'"), ("Hi", "should be an object")],
)
def test_a_part_that_is_not_text_is_refused(part, reason):
    with pytest.raises(InvalidRequest, match=reason):
        ChatMessage.parse({"role": "user", "content": [part]})
