"""Notices a model that keeps making one call and getting one result."""

from collections.abc import Sequence

from llamaserve.core.events import Notice
from llamaserve.core.requests import Message

ROUNDS = 3


def looping_tool(messages: Sequence[Message]) -> str | None:
    rounds = messages[-2 * ROUNDS :]
    if [(m.role, len(m.calls)) for m in rounds] != [("assistant", 1), ("tool", 0)] * ROUNDS:
        return None
    calls = {(m.calls[0].name, "".join(m.calls[0].arguments.split())) for m in rounds[::2]}
    return calls.pop()[0] if len(calls) == len({m.content for m in rounds[1::2]}) == 1 else None


def loop_notice(tool: str) -> Notice:
    return Notice(
        "call_loop",
        f"The model has called {tool!r:.70} {ROUNDS} times in a row with the same arguments and the same result, so "
        "this reply may not call it. If the repeats are wanted, set `loop_guard: false` in the request or the catalog.",
    )
