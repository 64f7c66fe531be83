"""Renders a conversation, adapted to what its template turns out to take."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.probing import TOOL, USER, find_quirks
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import TemplateFailed
from llamaserve.chat.rendering.template import Template
from llamaserve.chat.rendering.tool_schemas import flatten_tool
from llamaserve.chat.rendering.tracing import TracedMessages, plainly_shows_all
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import Message, Tool

Variables = Mapping[str, Any]

_NO_VARIABLES: Variables = MappingProxyType({})
_CUT_MARK = "CutTheReplyHere "  # shows where a continued message ends, and its space whether the template trims

# What is left to try, in order, when a template refuses or shortens a conversation of a shape that no probe had.
_LAST_RESORTS: tuple[tuple[history.Step, ...], ...] = (
    (history.merge_leading_system, history.fold_late_system),
    (history.stray_results_as_text,),
    (history.merge_leading_system, history.fold_late_system, history.merge_same_role, history.add_empty_first_user),
    (history.text_before_calls,),
    (history.add_answer_after_results,),
    (
        history.system_as_user,
        history.merge_same_role,
        history.add_empty_first_user,
        history.calls_as_text,
        history.results_as_text,
    ),
)


class _Attempt(NamedTuple):
    text: str
    quirks: Quirks
    tools: Sequence[Tool]


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._quirks: dict[bool, Quirks] = {}

    def quirks(self, *, with_tools: bool) -> Quirks:
        """Returns the template's quirks, probing for them on first use."""
        if with_tools not in self._quirks:
            self._quirks[with_tools] = find_quirks(self._render, self.template.source, with_tools=with_tools)
        return self._quirks[with_tools]

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        open_reply: bool = True,
        variables: Variables = _NO_VARIABLES,
    ) -> str:
        """Returns the first prompt that the template gives, whatever it leaves out. Raises InvalidRequest."""
        return next(self._attempts(messages, tools, open_reply, variables)).text

    def try_render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Works like `render`, but returns nothing if the template refuses the conversation."""
        try:
            return self.render(messages, tools, **options)
        except TemplateFailed:
            return ""

    def render_checked(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        open_reply: bool = True,
        variables: Variables = _NO_VARIABLES,
        may_lose_last: bool = False,
    ) -> str:
        """Returns a prompt that has every message's text. Raises InvalidRequest if the template gives none."""
        first_lost = None
        for attempt in self._attempts(messages, tools, open_reply, variables):
            has_parts = attempt.quirks.content_as_parts or attempt.quirks.reasoning_as_part
            if not has_parts and plainly_shows_all(attempt.text, messages):
                return attempt.text
            traced = TracedMessages(messages)
            try:
                traced_text = self._render(attempt.quirks, traced.messages, attempt.tools, open_reply, variables)
            except TemplateFailed:
                return attempt.text  # it takes only certain texts, so it has read them
            lost = [index for index in traced.lost_in(traced_text) if not may_lose_last or index < len(messages) - 1]
            if traced.has_raw_parts(traced_text):
                lost = [index for index, message in enumerate(messages) if message.content.strip()]
            if not lost:
                return attempt.text
            first_lost = first_lost or messages[lost[0]]
        assert first_lost
        raise TemplateFailed(
            f"The chat template leaves out text of a message with the role `{first_lost.role}`, however the "
            "conversation is arranged. Remove that message, or set another `template:` in the model's catalog entry.",
            "messages",
        )

    def render_unfinished(self, messages: Sequence[Message], tools: Sequence[Tool], *, variables: Variables) -> str:
        """Returns a prompt that ends inside the last message, so that the model continues it."""
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", "messages")
        *earlier, last = messages
        if last.content:
            marked = replace(last, content=last.content + _CUT_MARK)
        else:
            marked = replace(last, reasoning=last.reasoning and last.reasoning + _CUT_MARK)
        text = self.render_checked([*earlier, marked], tools, open_reply=False, variables=variables, may_lose_last=True)
        before, found, after = text.rpartition(_CUT_MARK.strip())
        if found and _CUT_MARK in marked.content + marked.reasoning:
            return before if after.startswith(" ") else before.rstrip()  # the template trims its messages
        return self.render_checked(earlier, tools, variables=variables) + last.content

    def _attempts(
        self, messages: Sequence[Message], tools: Sequence[Tool], open_reply: bool, variables: Variables
    ) -> Iterator[_Attempt]:
        """Yields a prompt for each arrangement of the conversation that the template accepts, the least changed first.

        Raises the template's first refusal if there is none.
        """
        quirks = self.quirks(with_tools=bool(tools))
        refusal = None
        try:
            yield _Attempt(self._render(quirks, messages, tools, open_reply, variables), quirks, tools)
        except TemplateFailed as error:
            refusal = error
        others = [quirks.plus(*steps) for steps in _LAST_RESORTS]
        if refusal and tools and not self._accepts(quirks, tools) and self._accepts(quirks, [TOOL]):
            tools = [tool if self._accepts(quirks, [tool]) else flatten_tool(tool) for tool in tools]
            others.insert(0, quirks)
        if refusal and self._needs_parts(quirks, variables):
            others.append(replace(quirks, content_as_parts=True))
        for other in others:
            with suppress(TemplateFailed):
                yield _Attempt(self._render(other, messages, tools, open_reply, variables), other, tools)
                refusal = None
        if refusal:
            raise refusal

    def _needs_parts(self, quirks: Quirks, variables: Variables) -> bool:
        """Returns whether the template accepts content only as parts. The probes miss that if it needs a variable."""
        traced = TracedMessages([USER])
        if self._accepts(quirks, (), variables):
            return False
        try:
            text = self._render(replace(quirks, content_as_parts=True), traced.messages, (), variables=variables)
        except TemplateFailed:
            return False
        return not traced.has_raw_parts(text)

    def _accepts(self, quirks: Quirks, tools: Sequence[Tool], variables: Variables = _NO_VARIABLES) -> bool:
        """Returns whether the template renders one user message with these tools and variables."""
        try:
            return bool(self._render(quirks, [USER], tools, variables=variables))
        except TemplateFailed:
            return False

    def _render(
        self,
        quirks: Quirks,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        open_reply: bool = True,
        variables: Variables = _NO_VARIABLES,
    ) -> str:
        given = {**variables, **quirks.variables(tools), "add_generation_prompt": open_reply}
        text = self.template.render(quirks.messages(messages, variables), **given)
        return text.replace(history.JOIN_MARK + quirks.end_of_turn, "").replace(history.JOIN_MARK, "")
