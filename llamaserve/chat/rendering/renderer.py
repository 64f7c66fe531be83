"""Renders a conversation, adapted to what its template turns out to take."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.probing import TOOL, USER, QuirkProbe
from llamaserve.chat.rendering.quirks import Quirks
from llamaserve.chat.rendering.sandbox import Template, TemplateFailed
from llamaserve.chat.rendering.tool_schemas import flatten_tool
from llamaserve.chat.rendering.tracing import lost_messages, plainly_shows_all
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import ChatRequest, Message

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


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self._quirks: dict[bool, Quirks] = {}

    def quirks(self, *, with_tools: bool) -> Quirks:
        """Returns the template's quirks, probing for them on first use."""
        if with_tools not in self._quirks:
            self._quirks[with_tools] = QuirkProbe(self.template, with_tools=with_tools).run()
        return self._quirks[with_tools]

    def render_unchecked(self, messages: Sequence[Message], **options: Any) -> str:
        """Returns the first prompt that the template gives, whatever it leaves out. `options` are a request's."""
        text, _, _ = next(self._attempts(ChatRequest(messages=tuple(messages), **options)))
        return text

    def try_render(self, messages: Sequence[Message], **options: Any) -> str:
        """Works like `render_unchecked`, but returns nothing if the template refuses the conversation."""
        try:
            return self.render_unchecked(messages, **options)
        except TemplateFailed:
            return ""

    def render(self, request: ChatRequest) -> str:
        """Returns a prompt that has every message's text. Raises InvalidRequest if the template gives none.

        With `continue_last`, the prompt ends inside the last message.
        """
        messages = request.messages
        if not request.continue_last:
            return self._render_checked(request)
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            raise InvalidRequest("Only an assistant message without tool calls can be continued.", "messages")
        earlier, last = messages[:-1], messages[-1]
        if last.content:
            marked = replace(last, content=last.content + _CUT_MARK)
        else:
            marked = replace(last, reasoning=last.reasoning and last.reasoning + _CUT_MARK)
        text = self._render_checked(replace(request, messages=(*earlier, marked), opens_reply=False), len(earlier))
        before, found, after = text.rpartition(_CUT_MARK.strip())
        if found and _CUT_MARK in marked.content + marked.reasoning:
            return before if after.startswith(" ") else before.rstrip()  # the template trims its messages
        return self._render_checked(replace(request, messages=earlier, opens_reply=True)) + last.content

    def _render_checked(self, request: ChatRequest, may_lose: int | None = None) -> str:
        """Returns the first prompt that leaves out no message, except perhaps the one at the index `may_lose`."""
        lost_roles = []
        for text, quirks, rendered in self._attempts(request):
            has_parts = quirks.content_as_parts or quirks.reasoning_as_part
            if not has_parts and plainly_shows_all(text, request.messages):
                return text
            lost = [index for index in lost_messages(self.template, quirks, rendered) if index != may_lose]
            if not lost:
                return text
            lost_roles.append(request.messages[lost[0]].role)
        raise TemplateFailed(
            f"The chat template leaves out text of a message with the role `{lost_roles[0]}`, however the "
            "conversation is arranged. Remove that message, or set another `template:` in the model's catalog entry.",
            "messages",
        )

    def _attempts(self, request: ChatRequest) -> Iterator[tuple[str, Quirks, ChatRequest]]:
        """Yields each prompt that the template gives for the conversation, with what it was rendered from.

        The least changed arrangement comes first. Raises the template's first refusal if it gives none.
        """
        quirks = self.quirks(with_tools=bool(request.tools))

        def accepts(**options: Any) -> bool:
            return bool(quirks.try_render(self.template, ChatRequest(messages=(USER,), **options)))

        refusal = None
        try:
            yield quirks.render(self.template, request), quirks, request
        except TemplateFailed as error:
            refusal = error
        others = [quirks.plus(*steps) for steps in _LAST_RESORTS]
        if refusal and request.tools and not accepts(tools=request.tools) and accepts(tools=(TOOL,)):
            tools = tuple(tool if accepts(tools=(tool,)) else flatten_tool(tool) for tool in request.tools)
            request = replace(request, tools=tools)
            others.insert(0, quirks)
        # The probes miss that a template takes content only as parts if it also needs one of the request's variables.
        if refusal and not accepts(template_variables=request.template_variables):
            others.append(replace(quirks, content_as_parts=True))
        for other in others:
            with suppress(TemplateFailed):
                yield other.render(self.template, request), other, request
                refusal = None
        if refusal:
            raise refusal
