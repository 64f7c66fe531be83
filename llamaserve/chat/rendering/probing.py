"""Finds a template's quirks by rendering small conversations and looking for their texts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.chat.rendering.tool_schemas import find_hidden
from llamaserve.core.requests import Message, Tool, ToolCall

Render = Callable[[Quirks, Sequence[Message], Sequence[Tool]], str]

SYSTEM, SYSTEM_2, SYSTEM_3 = (Message("system", f"System{number}") for number in ("One", "Two", "Three"))
USER, USER_2, USER_3 = Message("user", "UserOne"), Message("user", "UserTwo"), Message("user", "UserThree")
ANSWER, ANSWER_2 = Message("assistant", "AnswerOne"), Message("assistant", "AnswerTwo")
REASONING = "ThoughtOne"
TOOL = Tool(
    "probe_tool",
    "Looks a word up.",
    {"type": "object", "properties": {"word": {"type": "string", "description": "The word."}}, "required": ["word"]},
)
CALL = ToolCall("call_0000000001", TOOL.name, '{"word": "ValueOne"}')
CALL_2 = ToolCall("call_0000000002", TOOL.name, '{"word": "ValueTwo"}')
CALLING = Message("assistant", calls=(CALL,))
RESULT, RESULT_2 = Message("tool", "ResultOne", call_id=CALL.id), Message("tool", "ResultTwo", call_id=CALL_2.id)

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")


def find_quirks(render: Render, source: str, *, with_tools: bool) -> Quirks:
    probe = _QuirkProbe(render, (TOOL,) if with_tools else ())
    ways = [Quirks(), Quirks(content_as_parts=True), Quirks(every_variable=True), Quirks().plus(history.system_first)]
    probe.choose([USER], ways)
    probe.choose([USER, ANSWER, USER_2], [probe.quirks, replace(probe.quirks, always_reasoning=True)])
    _probe_roles(probe, source)
    _probe_calls(probe)
    thinking = [[USER, replace(ANSWER, reasoning=REASONING)], [USER, replace(CALLING, reasoning=REASONING), RESULT]]
    if with_tools and TOOL.description in probe.text(probe.quirks, [USER]):
        hidden = find_hidden(lambda tool: probe.text(probe.quirks, [USER], [tool]), TOOL)
        probe.quirks = replace(probe.quirks, hidden=hidden)
    ways = [replace(probe.quirks, reasoning_key=key) for key in _REASONING_KEYS]
    for quirks, messages in product([*ways, replace(probe.quirks, reasoning_as_part=True)], thinking):
        if REASONING in (text := probe.text(quirks, messages)) and not re.search(f"{REASONING}[\"']", text):
            return quirks
    return probe.quirks


def _probe_roles(probe: "_QuirkProbe", source: str) -> None:
    # A template that prints any role it is given does not thereby know this one.
    if not re.search(r"""["']developer["']""", source):
        probe.add(history.developer_as_system)
    probe.need([SYSTEM, USER], history.system_as_user)
    probe.need([replace(SYSTEM, role="developer"), USER], history.developer_as_system)
    probe.need([SYSTEM, SYSTEM_2, USER], history.one_system)
    probe.need([SYSTEM, SYSTEM_2, SYSTEM_3, USER], history.one_system)
    probe.need([SYSTEM, replace(SYSTEM_2, role="developer"), USER], history.one_system)
    for late in (SYSTEM_2, replace(SYSTEM_2, role="developer")):
        messages = [SYSTEM, USER, ANSWER, late, USER_2]
        probe.need(messages, history.fold_late_system)
        if late.content not in probe.text(probe.quirks, messages).partition(ANSWER.content)[2]:
            probe.add(history.fold_late_system)
    probe.need([SYSTEM, USER, ANSWER], history.system_as_user_mid_turn)
    probe.need([USER, USER_2, ANSWER, ANSWER_2, USER_3], history.merge_repeats)
    probe.need([ANSWER, USER], history.user_first)


def _probe_calls(probe: "_QuirkProbe") -> None:
    extra_steps: list[set[history.Step]] = [set(), {history.short_ids}, {history.results_as_text}]
    ways = [
        replace(probe.quirks.plus(*steps), arguments_as_text=text, null_beside_calls=null)
        for steps, text, null in product(extra_steps, (False, True), (False, True))
    ]
    if not probe.choose([USER, CALLING, RESULT], ways):
        probe.add(history.calls_as_text, history.results_as_text)
        return
    probe.need([USER, replace(CALLING, calls=(CALL, CALL_2)), RESULT, RESULT_2], history.one_call_a_turn)
    probe.choose(
        [USER, replace(ANSWER, calls=(CALL,)), RESULT],
        [probe.quirks, probe.quirks.plus(history.text_before_calls)],
    )
    _probe_text_beside_calls(probe)


def _probe_text_beside_calls(probe: "_QuirkProbe") -> None:
    """A template that writes the text after the results also ends the turn there, and leaves the model no place."""
    messages = [USER, replace(ANSWER, calls=(CALL,)), RESULT]
    if ANSWER.content not in probe.text(probe.quirks, messages).partition(RESULT.content)[2]:
        return
    before, _, after = probe.text(probe.quirks.plus(history.text_before_calls), messages).partition(ANSWER.content)
    calls = probe.text(probe.quirks, [USER, CALLING, RESULT]).removeprefix(before)
    end_of_turn = after.removesuffix(calls) if after.endswith(calls) else ""
    probe.quirks = replace(probe.quirks.plus(history.text_joined_to_calls), end_of_turn=end_of_turn)


class _QuirkProbe:
    def __init__(self, render: Render, tools: Sequence[Tool]) -> None:
        self._render = render
        self._tools = tools
        self.quirks = Quirks()

    def add(self, *steps: history.Step) -> None:
        self.quirks = self.quirks.plus(*steps)

    def need(self, messages: Sequence[Message], step: history.Step) -> None:
        if not self._shows(self.quirks, messages):
            self.add(step)

    def choose(self, messages: Sequence[Message], ways: Sequence[Quirks]) -> bool:
        """Takes the first way that shows the conversation, if there is one."""
        for quirks in ways:
            if self._shows(quirks, messages):
                self.quirks = quirks
                return True
        return False

    def text(self, quirks: Quirks, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(quirks, messages, tools or self._tools)
        except TemplateFailed:
            return ""

    def _shows(self, quirks: Quirks, messages: Sequence[Message]) -> bool:
        """Whether every text is there, and none is in the notation of a Python object."""
        text = self.text(quirks, messages)
        values = [value for m in messages for call in m.calls for value in re.findall(r"Value\w+", call.arguments)]
        printed_raw = "'text': '" in text or "{'word': 'Value" in text
        return all(m.content in text for m in messages) and all(value in text for value in values) and not printed_raw
