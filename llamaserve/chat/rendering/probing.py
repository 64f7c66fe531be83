"""Finds a template's quirks by rendering small conversations and looking for their texts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import Template
from llamaserve.chat.rendering.tool_schemas import find_omitted_features
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall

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


class QuirkProbe:
    """Collects a template's quirks, with or without tools, one probe conversation at a time."""

    def __init__(self, template: Template, *, with_tools: bool) -> None:
        self._template = template
        self._tools = (TOOL,) if with_tools else ()
        self._quirks = Quirks()

    def run(self) -> Quirks:
        """Returns what must be done to a conversation for the template to show all of it."""
        basics = [Quirks(content_as_parts=True), Quirks(every_variable=True), Quirks().plus(history.add_empty_system)]
        self._choose([USER], [Quirks(), *basics])
        self._choose([USER, ANSWER, USER_2], [self._quirks, replace(self._quirks, always_reasoning=True)])
        self._probe_roles()
        self._probe_calls()
        if self._tools and TOOL.description in self._render([USER]):
            omitted = find_omitted_features(lambda tool: self._render([USER], tools=(tool,)), TOOL)
            self._quirks = replace(self._quirks, omitted=omitted)
        thinking = [[USER, replace(ANSWER, reasoning=REASONING)], [USER, replace(CALLING, reasoning=REASONING), RESULT]]
        candidates = [replace(self._quirks, reasoning_key=key) for key in _REASONING_KEYS]
        for quirks, messages in product([*candidates, replace(self._quirks, reasoning_as_part=True)], thinking):
            text = self._render(messages, quirks)
            if REASONING in text and not re.search(f"{REASONING}[\"']", text):  # a quote shows a printed Python object
                return quirks
        return self._quirks

    def _probe_roles(self) -> None:
        """Adds the steps that the template needs for system messages and for the order of turns."""
        developer = replace(SYSTEM_2, role="developer")
        # A template that prints any role it is given does not thereby know this one.
        if not re.search(r"""["']developer["']""", self._template.source):
            self._quirks = self._quirks.plus(history.developer_as_system)
        self._add_if_needed([SYSTEM, USER], history.system_as_user)
        self._add_if_needed([developer, USER], history.developer_as_system)
        for more in ([SYSTEM_2], [SYSTEM_2, SYSTEM_3], [developer]):
            self._add_if_needed([SYSTEM, *more, USER], history.merge_leading_system)
        for late in (SYSTEM_2, developer):
            messages = [SYSTEM, USER, ANSWER, late, USER_2]
            self._add_if_needed(messages, history.fold_late_system)
            if late.content not in self._render(messages).partition(ANSWER.content)[2]:
                self._quirks = self._quirks.plus(history.fold_late_system)
        self._add_if_needed([SYSTEM, USER, ANSWER], history.system_as_user_mid_turn)
        self._add_if_needed([USER, USER_2, ANSWER, ANSWER_2, USER_3], history.merge_same_role)
        self._add_if_needed([ANSWER, USER], history.add_empty_first_user)

    def _probe_calls(self) -> None:
        """Adds the steps that the template needs for tool calls and their results."""
        extra_steps: list[set[history.Step]] = [set(), {history.shorten_call_ids}, {history.results_as_text}]
        candidates = [
            replace(self._quirks.plus(*steps), arguments_as_text=text, null_beside_calls=null)
            for steps, text, null in product(extra_steps, (False, True), (False, True))
        ]
        if not self._choose([USER, CALLING, RESULT], candidates):
            self._quirks = self._quirks.plus(history.calls_as_text, history.results_as_text)
            return
        parallel = [USER, replace(CALLING, calls=(CALL, CALL_2)), RESULT, RESULT_2]
        self._add_if_needed(parallel, history.split_parallel_calls)
        with_text = [USER, replace(ANSWER, calls=(CALL,)), RESULT]
        text_first = self._quirks.plus(history.text_before_calls)
        self._choose(with_text, [self._quirks, text_first])
        # A template that writes a turn's text after its results also ends the turn there, so the model can't reply.
        if ANSWER.content in self._render(with_text).partition(RESULT.content)[2]:
            before, _, after = self._render(with_text, text_first).partition(ANSWER.content)
            calls = self._render([USER, CALLING, RESULT]).removeprefix(before)
            end_of_turn = after.removesuffix(calls) if after.endswith(calls) else ""
            self._quirks = replace(self._quirks.plus(history.text_joined_to_calls), end_of_turn=end_of_turn)

    def _add_if_needed(self, messages: Sequence[Message], step: history.Step) -> None:
        """Adds the step if the template does not show these messages without it."""
        if not self._choose(messages, [self._quirks]):
            self._quirks = self._quirks.plus(step)

    def _choose(self, messages: Sequence[Message], candidates: Sequence[Quirks]) -> bool:
        """Adopts the first candidate with which the template shows the messages. Returns whether there was one."""
        texts = [message.content for message in messages]
        texts += [value for m in messages for call in m.calls for value in re.findall(r"Value\w+", call.arguments)]
        for quirks in candidates:
            prompt = self._render(messages, quirks)
            has_python_object = "'text': '" in prompt or "{'word': 'Value" in prompt
            if all(text in prompt for text in texts) and not has_python_object:
                self._quirks = quirks
                return True
        return False

    def _render(self, messages: Sequence[Message], quirks: Quirks | None = None, tools: tuple[Tool, ...] = ()) -> str:
        """Returns a probe's prompt, by default with the quirks found so far, or nothing if it is refused."""
        request = ChatRequest(messages=tuple(messages), tools=tools or self._tools)
        return (quirks or self._quirks).try_render(self._template, request)
