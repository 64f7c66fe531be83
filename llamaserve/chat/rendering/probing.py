"""Finds a template's quirks by rendering small conversations and looking for their texts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.chat.rendering.tool_schemas import find_omitted_features
from llamaserve.core.requests import Message, Tool, ToolCall

Render = Callable[[Quirks, Sequence[Message], Sequence[Tool]], str]

SYSTEM, SYSTEM_2, SYSTEM_3 = (Message("system", f"System{number}") for number in ("One", "Two", "Three"))
USER, USER_2, USER_3 = Message("user", "UserOne"), Message("user", "UserTwo"), Message("user", "UserThree")
ANSWER, ANSWER_2 = Message("assistant", "AnswerOne"), Message("assistant", "AnswerTwo")
REASONING = "ThoughtOne"
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}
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
    """Returns what must be done to a conversation, with or without tools, for the template to show all of it."""
    probe = _QuirkProbe(render, (TOOL,) if with_tools else ())
    candidates = [
        Quirks(),
        Quirks(content_as_parts=True),
        Quirks(every_variable=True),
        Quirks().plus(history.add_empty_system),
    ]
    probe.choose([USER], candidates)
    probe.choose([USER, ANSWER, USER_2], [probe.quirks, replace(probe.quirks, always_reasoning=True)])
    _probe_roles(probe, source)
    _probe_calls(probe)
    thinking = [[USER, replace(ANSWER, reasoning=REASONING)], [USER, replace(CALLING, reasoning=REASONING), RESULT]]
    if with_tools and TOOL.description in probe.try_render(probe.quirks, [USER]):
        omitted = find_omitted_features(lambda tool: probe.try_render(probe.quirks, [USER], [tool]), TOOL)
        probe.quirks = replace(probe.quirks, omitted=omitted)
    candidates = [replace(probe.quirks, reasoning_key=key) for key in _REASONING_KEYS]
    for quirks, messages in product([*candidates, replace(probe.quirks, reasoning_as_part=True)], thinking):
        text = probe.try_render(quirks, messages)
        if REASONING in text and not re.search(f"{REASONING}[\"']", text):  # a quote shows a printed Python object
            return quirks
    return probe.quirks


def _probe_roles(probe: "_QuirkProbe", source: str) -> None:
    """Adds the steps that the template needs for system messages and for the order of turns."""
    # A template that prints any role it is given does not thereby know this one.
    if not re.search(r"""["']developer["']""", source):
        probe.add(history.developer_as_system)
    probe.add_if_needed([SYSTEM, USER], history.system_as_user)
    probe.add_if_needed([replace(SYSTEM, role="developer"), USER], history.developer_as_system)
    probe.add_if_needed([SYSTEM, SYSTEM_2, USER], history.merge_leading_system)
    probe.add_if_needed([SYSTEM, SYSTEM_2, SYSTEM_3, USER], history.merge_leading_system)
    probe.add_if_needed([SYSTEM, replace(SYSTEM_2, role="developer"), USER], history.merge_leading_system)
    for late in (SYSTEM_2, replace(SYSTEM_2, role="developer")):
        messages = [SYSTEM, USER, ANSWER, late, USER_2]
        probe.add_if_needed(messages, history.fold_late_system)
        if late.content not in probe.try_render(probe.quirks, messages).partition(ANSWER.content)[2]:
            probe.add(history.fold_late_system)
    probe.add_if_needed([SYSTEM, USER, ANSWER], history.system_as_user_mid_turn)
    probe.add_if_needed([USER, USER_2, ANSWER, ANSWER_2, USER_3], history.merge_same_role)
    probe.add_if_needed([ANSWER, USER], history.add_empty_first_user)


def _probe_calls(probe: "_QuirkProbe") -> None:
    """Adds the steps that the template needs for tool calls and their results."""
    extra_steps: list[set[history.Step]] = [set(), {history.shorten_call_ids}, {history.results_as_text}]
    candidates = [
        replace(probe.quirks.plus(*steps), arguments_as_text=text, null_beside_calls=null)
        for steps, text, null in product(extra_steps, (False, True), (False, True))
    ]
    if not probe.choose([USER, CALLING, RESULT], candidates):
        probe.add(history.calls_as_text, history.results_as_text)
        return
    probe.add_if_needed([USER, replace(CALLING, calls=(CALL, CALL_2)), RESULT, RESULT_2], history.split_parallel_calls)
    probe.choose(
        [USER, replace(ANSWER, calls=(CALL,)), RESULT],
        [probe.quirks, probe.quirks.plus(history.text_before_calls)],
    )
    _probe_text_beside_calls(probe)


def _probe_text_beside_calls(probe: "_QuirkProbe") -> None:
    """Adds `text_joined_to_calls` if the template writes a turn's text after its results.

    Such a template also ends the turn there, which leaves the model no place to reply.
    """
    messages = [USER, replace(ANSWER, calls=(CALL,)), RESULT]
    if ANSWER.content not in probe.try_render(probe.quirks, messages).partition(RESULT.content)[2]:
        return
    before, _, after = probe.try_render(probe.quirks.plus(history.text_before_calls), messages).partition(
        ANSWER.content
    )
    calls = probe.try_render(probe.quirks, [USER, CALLING, RESULT]).removeprefix(before)
    end_of_turn = after.removesuffix(calls) if after.endswith(calls) else ""
    probe.quirks = replace(probe.quirks.plus(history.text_joined_to_calls), end_of_turn=end_of_turn)


class _QuirkProbe:
    """Collects a template's quirks, one probe conversation at a time."""

    def __init__(self, render: Render, tools: Sequence[Tool]) -> None:
        self._render = render
        self._tools = tools
        self.quirks = Quirks()

    def add(self, *steps: history.Step) -> None:
        self.quirks = self.quirks.plus(*steps)

    def add_if_needed(self, messages: Sequence[Message], step: history.Step) -> None:
        """Adds the step if the template does not show these messages without it."""
        if not self._shows_everything(self.quirks, messages):
            self.add(step)

    def choose(self, messages: Sequence[Message], candidates: Sequence[Quirks]) -> bool:
        """Adopts the first candidate with which the template shows the messages. Returns whether there was one."""
        for quirks in candidates:
            if self._shows_everything(quirks, messages):
                self.quirks = quirks
                return True
        return False

    def try_render(self, quirks: Quirks, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(quirks, messages, tools or self._tools)
        except TemplateFailed:
            return ""

    def _shows_everything(self, quirks: Quirks, messages: Sequence[Message]) -> bool:
        """Returns whether the prompt has every text and argument, and none as a printed Python object."""
        text = self.try_render(quirks, messages)
        values = [value for m in messages for call in m.calls for value in re.findall(r"Value\w+", call.arguments)]
        printed_raw = "'text': '" in text or "{'word': 'Value" in text
        return all(m.content in text for m in messages) and all(value in text for value in values) and not printed_raw
