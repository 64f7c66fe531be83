"""Renders a conversation, adapted to what its template turns out to take."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.probing import TOOL, USER, find_quirks
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.template import Template, TemplateFailed
from llamaserve.chat.rendering.tool_schemas import flattened
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import Message, Tool

Variables = Mapping[str, Any]

_NONE: Variables = MappingProxyType({})
_CUT = "CutTheReplyHere "

# What is left to try, in order, when a template refuses a conversation of a shape that no probe had.
_LAST_RESORTS: tuple[tuple[history.Step, ...], ...] = (
    (history.one_system, history.fold_late_system, history.merge_repeats, history.user_first),
    (history.text_before_calls,),
    (history.answer_results,),
    (history.system_as_user, history.merge_repeats, history.user_first, history.calls_as_text, history.results_as_text),
)


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._quirks: dict[bool, Quirks] = {}

    def quirks(self, *, with_tools: bool) -> Quirks:
        if with_tools not in self._quirks:
            self._quirks[with_tools] = find_quirks(self._render, self.template.source, with_tools=with_tools)
        return self._quirks[with_tools]

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        open_reply: bool = True,
        variables: Variables = _NONE,
    ) -> str:
        """Raises InvalidRequest."""
        quirks = self.quirks(with_tools=bool(tools))
        try:
            return self._render(quirks, messages, tools, open_reply, variables)
        except TemplateFailed:
            if tools and not self._takes(quirks, tools) and self._takes(quirks, [TOOL]):
                tools = [tool if self._takes(quirks, [tool]) else flattened(tool) for tool in tools]
                with suppress(TemplateFailed):
                    return self._render(quirks, messages, tools, open_reply, variables)
            for other in (*(quirks.plus(*steps) for steps in _LAST_RESORTS), replace(quirks, content_as_parts=True)):
                with suppress(TemplateFailed):
                    return self._render(other, messages, tools, open_reply, variables)
            raise

    def render_unfinished(self, messages: Sequence[Message], tools: Sequence[Tool], *, variables: Variables) -> str:
        """Ends inside the last message, so that the model goes on with it."""
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", "messages")
        *earlier, last = messages
        if last.content:
            marked = replace(last, content=last.content + _CUT)
        else:
            marked = replace(last, reasoning=last.reasoning and last.reasoning + _CUT)
        text = self.render([*earlier, marked], tools, open_reply=False, variables=variables)
        before, found, after = text.rpartition(_CUT.strip())
        if found and _CUT in marked.content + marked.reasoning:
            return before if after.startswith(" ") else before.rstrip()  # the template trims its messages
        return self.render(earlier, tools, variables=variables) + last.content

    def _takes(self, quirks: Quirks, tools: Sequence[Tool]) -> bool:
        try:
            return bool(self._render(quirks, [USER], tools))
        except TemplateFailed:
            return False

    def _render(
        self,
        quirks: Quirks,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        open_reply: bool = True,
        variables: Variables = _NONE,
    ) -> str:
        given = deepcopy({**variables, **quirks.variables(tools)})  # a template may edit lists
        given["add_generation_prompt"] = open_reply
        text = self.template.render(quirks.messages(messages, variables), **given)
        return text.replace(history.JOINT + quirks.end_of_turn, "").replace(history.JOINT, "")
