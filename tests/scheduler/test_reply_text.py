from unittest.mock import Mock, call

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamaserve.core.jobs import Ending, ThinkingBlock
from llamaserve.scheduler.reply_text import ReplyText
from tests.support.running import job_of

THINKING = ThinkingBlock("<think>", "</think>")
WITH_LEAD = ThinkingBlock("<think>", "</think>", lead="to=user>")
USER = Ending(line_starts=("User:",))


def shown(text, size, at_line_start=False, **job):
    reply, data = ReplyText(job_of(id=0, prompt=[0], **job), at_line_start), text.encode()
    for start in range(0, len(data), size):
        if reply.ended_by is None:
            reply.add(data[start : start + size])
    reply.close()
    reasoning, answer = reply.take()
    return answer if reasoning is None else (reasoning, answer)


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("one ENDING two", {"stop": ("ENDING",)}, "one "),
        ("one END", {"stop": ("ENDING",)}, "one END"),
        ("aaab", {"stop": ("aab",)}, "a"),
        ("ok 🌙 月 x", {"stop": ("月", "")}, "ok 🌙 "),
        ("The User: field\nUser: more", {"ending": USER}, "The User: field"),
        ("User: more", {"ending": USER}, "User: more"),
        ("User: more", {"ending": USER, "at_line_start": True}, ""),
        ("\n<think>a END</think>\n\nb END", {"stop": ("END",), "thinking": THINKING}, ("a END", "\n\nb ")),
        ("<think>a\nb</think>\n\nc\nd", {"stop": ("\n",), "thinking": THINKING}, ("a\nb", "\n\nc")),
        ("<think>a</think>\nUser: b", {"ending": USER, "thinking": THINKING}, ("a", "\n")),
        ("a <think> END", {"stop": ("END",), "thinking": THINKING}, "a <think> "),
        ("to=user>a user", {"stop": ("user",), "thinking": WITH_LEAD}, "to=user>a "),
        ("<think></think> to=user>a user", {"stop": ("user",), "thinking": WITH_LEAD}, ("", " to=user>a ")),
        ("to=use it", {"stop": ("use",), "thinking": WITH_LEAD}, "to="),
        ("<thi", {"stop": ("th",), "thinking": THINKING}, "<"),
        ("<think>a<|end|>b", {"ending": Ending(texts=("<|end|>",)), "thinking": THINKING}, ("a", "")),
    ],
)
def test_where_text_ends(text, options, expected, size):
    assert shown(text, size, **options) == expected


@pytest.mark.parametrize(
    ("stop", "expected"), [("<|sep|>", "one"), ("e<|sep|> t", "on"), ("<|sep|> three", "one two"), ("x", "one two")]
)
def test_a_stop_string_may_hold_a_control_token_which_is_never_shown(stop, expected):
    reply = ReplyText(job_of(id=0, prompt=[0], stop=(stop,)), False)
    reply.add(b"one")
    reply.add_hidden("<|sep|>")
    if reply.ended_by is None:
        reply.add(b" two")
    reply.close()
    assert (reply.take()[1], reply.ended_by) == (expected, None if expected == "one two" else stop)


@pytest.mark.parametrize("pieces", [["</think>"], ["<|end|>", "<|start|>", "assistant"]])
def test_only_the_closer_s_own_token_ends_the_reasoning_and_the_listener_is_told(pieces):
    listener, closer = Mock(), "".join(pieces)
    reply = ReplyText(job_of([0], thinking=ThinkingBlock("<think>", closer, token=7)), False, listener)
    reply.add(f"<think>a {closer} b".encode())
    assert reply.is_reasoning and listener.mock_calls == [call.reasoning_started()]
    reply.expect_closer()
    for piece in [*pieces[:-1], pieces[-1] + " c"]:
        reply.add(piece.encode())
    assert listener.mock_calls[1:] == [call.reasoning_ended(" c")]
    assert reply.take() == (f"a {closer} b", " c")


def test_half_a_character_at_the_end_is_not_shown():
    reply = ReplyText(job_of(id=0, prompt=[0]), False)
    reply.add("a🌙".encode()[:-1])
    reply.close()
    assert reply.take() == (None, "a")


@settings(derandomize=True, deadline=None)
@given(st.text("abé🌙", max_size=30), st.text("abé🌙", min_size=1, max_size=4), st.integers(1, 7))
def test_any_split_shows_exactly_the_text_before_the_stop_string(text, stop, size):
    assert shown(text, size, stop=(stop,)) == text.split(stop)[0]
