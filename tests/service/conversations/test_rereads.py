from dataclasses import replace

import pytest

from llamaserve.core.events import Usage
from llamaserve.core.requests import ChatRequest, Message, Tool
from llamaserve.service.conversations.rereads import Rereads


def text(topic, lines=200):
    return "".join(f"Line {number} is about {topic}.\n" for number in range(1, lines + 1))


TOOLS = tuple(Tool(name, text(name, 20), {"type": "object"}) for name in ("read", "edit"))
SYSTEM, USER, ANSWER = Message("system", text("rules")), Message("user", text("cats")), Message("assistant", "Yes.")
FIRST = ChatRequest(messages=(SYSTEM, USER), tools=TOOLS)


def warning(request, cached=0, model="m"):
    rereads = Rereads()
    for earlier in FIRST, ChatRequest(messages=(Message("user", text("something else")),)):
        rereads.remember(rereads.compare("m", earlier)[0])
    _, comparison = rereads.compare(model, request)
    notices = comparison.notices(Usage(5000, cached), 12.34) if comparison else ()
    return notices[0].message if notices else None


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (
            {"messages": (Message("system", SYSTEM.content.replace("Line 7 ", "secret ")), USER)},
            "is in message 1 (system), at line 7.",
        ),
        ({"messages": (SYSTEM, Message("user", "secret" + USER.content))}, "is in message 2 (user)."),
        ({"messages": (Message("user", SYSTEM.content), USER)}, "is in message 1 (user)."),
        ({"tools": (TOOLS[0], replace(TOOLS[1], name="secret"))}, "is in tool 2."),
        ({"tools": TOOLS[:1]}, "is in the number of tools, 1 against 2."),
        ({"reasoning_effort": "low"}, "is in the thinking settings"),
        ({"messages": (SYSTEM, USER, ANSWER, Message("user", "And?"))}, "No tool or message differs"),
    ],
)
def test_the_warning_counts_times_and_names_the_place_without_quoting(change, place):
    message = warning(replace(FIRST, **change), cached=100)
    assert message.startswith("4900 of the prompt's 5000 tokens were read, in 12.3 s")
    assert place in message and "secret" not in message


def test_new_text_a_cached_prompt_and_another_model_get_none():
    assert warning(ChatRequest(messages=(Message("system", text("dogs")), Message("user", text("birds"))))) is None
    assert warning(replace(FIRST, messages=(SYSTEM, Message("user", text("dogs")))), cached=2700) is None
    assert warning(FIRST, cached=4999) is None
    assert warning(FIRST, model="other") is None
