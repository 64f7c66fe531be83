from llamaserve.core.events import Accepted, ArgumentsDelta, CallStarted, Finished, Notice, TextDelta, Timings, Usage
from llamaserve.core.requests import ToolCall
from llamaserve.service.reply import Reply


def test_interleaved_choices_fold_apart_and_add_up():
    notice, timings = Notice("code", "said once"), Timings(0, 0)
    reply = Reply()
    for event in (
        Accepted("m", 5, 64),
        CallStarted(1, 0, "id", "f"),
        TextDelta(0, "a"),
        ArgumentsDelta(1, 0, "{"),
        TextDelta(0, "b"),
        ArgumentsDelta(1, 0, "}"),
        Finished(1, "tool_calls", "end_token", None, Usage(completion_tokens=3), timings, (notice,)),
        Finished(0, "stop", "end_token", None, Usage(5, completion_tokens=2), timings, (notice,)),
    ):
        reply.add(event)
    assert [(choice.text, choice.calls) for choice in reply.choices] == [("ab", []), ("", [ToolCall("id", "f", "{}")])]
    assert (reply.usage, reply.notices) == (Usage(5, completion_tokens=5), (notice,))
