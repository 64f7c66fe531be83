import pytest

from llamaserve.api.anthropic.body import MessagesBody
from llamaserve.api.openai.chat_body import ChatBody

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
