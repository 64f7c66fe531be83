"""How one model writes reasoning and tool calls, and what to expect of its reply to one request."""

import re
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llamaserve.chat.grammars.replies import chat_constraint
from llamaserve.chat.markers.detection import (
    EFFORT_LEVELS,
    detect_channels,
    detect_closing,
    detect_effort_levels,
    detect_tools,
    shows_documents,
)
from llamaserve.chat.parsing.parser import ReplyShape
from llamaserve.chat.parsing.patterns import is_tag
from llamaserve.chat.rendering.history import calls_as_text, pair_results, results_as_text
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.tool_prompt import (
    add_answer_reminders,
    add_answer_schema,
    add_documents,
    add_tool_prompt,
)
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice
from llamaserve.core.jobs import ThinkingBlock
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import ChatRequest

_GENERIC_TOOLS = Notice(
    "generic_tool_prompt",
    "This model's chat template does not present tools in a way that llamaserve knows, so they are described in a "
    "generic system prompt. A model that was trained for tools calls them more reliably.",
)
_NO_REASONING = Notice(
    "reasoning_unsupported", "This model's chat template has no reasoning, so the reasoning settings have no effect."
)


THINKING_SWITCHES = ("enable_thinking", "thinking")
_BOOLEAN = TypeAdapter(bool)
_OFF = ("none", "off", "disabled")


class ReplySyntax:
    """What probing a template has shown about the model's tool calls and reasoning."""

    def __init__(self, renderer: Renderer, vocabulary: VocabularyInfo) -> None:
        self.tools = detect_tools(renderer, vocabulary)
        self.channels = detect_channels(renderer, vocabulary)
        self._closing = detect_closing(renderer, self.channels) if self.channels else ("", "")
        self._effort_levels = detect_effort_levels(renderer)
        self._shows_documents = shows_documents(renderer)
        closer = self.channels.closer if self.channels else ""
        starts = (t.id for t in vocabulary.special.values() if t.type != "normal" and _is_first_tag_of(closer, t.text))
        self._closer_token = next(starts, None)

    @property
    def markers(self) -> frozenset[str]:
        """Returns the markers of calls and reasoning, which the parser needs to see in a reply."""
        return frozenset(self.tools.format.markers | (self.channels.markers if self.channels else set()))

    def adapt(self, request: ChatRequest) -> ChatRequest:
        """Returns the request as the template should see it.

        Tools, calls and documents that the template can't show are written into the messages.
        """
        _check_tool_choice(request)
        messages, notices, variables = request.messages, request.notices, _template_variables(request)
        tools = () if request.tool_choice == "none" else request.tools
        if not self.tools.writes_calls:
            messages = tuple(results_as_text([*calls_as_text([*pair_results(messages)], self.tools.format)]))
        if request.documents and self._shows_documents:
            variables["documents"] = list(request.documents)
        elif request.documents:
            messages = add_documents(messages, request.documents)
        if tools and not self.tools.lists_tools:
            messages = add_tool_prompt(request, add_answer_reminders(request, messages), self.tools.format)
            notices += (_GENERIC_TOOLS,)
        if tools and request.tool_choice == "auto" and request.schema is not None:
            messages = add_answer_schema(messages, request.schema)
        if not self.channels and (request.reasoning_budget or wants_thinking(request)):
            notices += (_NO_REASONING,)
        wanted = variables.get("reasoning_effort")
        if wanted in EFFORT_LEVELS and self._effort_levels and wanted not in self._effort_levels:
            level = _nearest_effort(str(wanted), self._effort_levels)
            variables["reasoning_effort"] = level
            accepted = ", ".join(self._effort_levels)
            message = f"This model's template takes the efforts {accepted}, so {wanted} became {level}."
            notices += (Notice("reasoning_effort_changed", message),)
        tools = tools if self.tools.lists_tools else ()
        return replace(request, messages=messages, tools=tools, notices=notices, template_variables=variables)

    def reopen_reasoning(self, request: ChatRequest, prompt: str) -> str:
        """Returns the prompt, ending in the reasoning to continue if there is any. Many templates leave that out."""
        if not request.continue_last or request.messages[-1].content:
            return prompt
        reasoning = request.messages[-1].reasoning
        if prompt.rstrip().endswith(reasoning.strip()):
            return prompt
        if not self.channels:
            return prompt + reasoning
        opener, closer = self.channels.opener, self.channels.closer
        ending = re.search(rf"({re.escape(opener)}\s*)?(?:{re.escape(closer)}\s*)?\Z", prompt[-200:])
        assert ending  # it matches at the very end, if nowhere else
        return prompt.removesuffix(ending[0]) + (ending[1] or opener) + reasoning

    def reply_shape(self, request: ChatRequest, prompt: str) -> tuple[ReplyShape, tuple[Notice, ...]]:
        """Returns what the reply may hold, and notices about what its grammar can't enforce.

        It takes the request as the client sent it, and the prompt that was rendered for it.
        """
        thinking = self._thinking_block(request, prompt)
        lead = self.channels.lead if self.channels and (thinking or not _continued_text(request)) else ""
        if prompt.rstrip().endswith(lead):
            lead = ""
        if thinking:
            thinking = self._add_closing_text(thinking, request, lead)
        written = "" if thinking else self._answer_so_far(request, prompt)
        constraint = chat_constraint(request, self.tools.format, lead, written)
        shape = ReplyShape(
            channels=self.channels,
            thinking=thinking,
            format=self.tools.format,
            tools={} if request.tool_choice == "none" else {tool.name: tool.parameters for tool in request.tools},
            most_calls=request.most_calls,
            grammar=constraint.grammar,
            is_json=request.schema is not None and not written,
            checked_schema=constraint.checked_schema,
        )
        return shape, constraint.notices

    def _add_closing_text(self, thinking: ThinkingBlock, request: ChatRequest, lead: str) -> ThinkingBlock:
        """Returns the block with the text to write around its closer when the reasoning budget is spent."""
        before, after = self._closing
        may_call = request.tools and request.tool_choice != "none"
        if after.strip() and (may_call or not lead):  # a call has a header of its own in place of the lead
            after = ""
        return replace(thinking, lead=lead, before_closer=before, after_closer=after)

    def _answer_so_far(self, request: ChatRequest, prompt: str) -> str:
        """Returns the part of a continued message that follows its reasoning, as the prompt has it."""
        written = request.messages[-1].content if _continued_text(request) else ""
        if self.channels and written.lstrip().startswith(self.channels.opener):
            written = written.partition(self.channels.closer)[2].lstrip()
        return written if prompt.endswith(written) else written.rstrip()  # the template may trim it

    def _thinking_block(self, request: ChatRequest, prompt: str) -> ThinkingBlock | None:
        """Returns the reasoning block that the reply starts in or may open, or None if it can have none."""
        if self.channels is None:
            return None
        opener, closer = self.channels.opener, self.channels.closer
        inside = prompt.rstrip().endswith(opener)
        written = _continued_text(request)
        if written:
            inside = written.startswith(opener) and closer not in written
            if not inside:
                return None
        elif request.continue_last:
            inside = prompt.rfind(opener) > prompt.rfind(closer)
        # A template that ignores the switch still gets its block closed at once.
        budget = 0 if wants_thinking(request) is False else request.reasoning_budget
        return ThinkingBlock(opener, closer, inside, budget, self._closer_token)


def _is_first_tag_of(closer: str, marker: str) -> bool:
    return is_tag(marker) and marker.endswith((">", "]")) and closer.startswith(marker)


def _continued_text(request: ChatRequest) -> str:
    """Returns the start of the reply if the client gave one to continue, or else nothing."""
    return request.messages[-1].content.strip() if request.continue_last and request.messages else ""


def _check_tool_choice(request: ChatRequest) -> None:
    names = [tool.name for tool in request.tools]
    if request.tool_choice == "required" and not names:
        raise InvalidRequest("`tool_choice` asks for a call, but the request has no `tools`.", "tool_choice")
    if request.required_tool is not None and request.required_tool not in names:
        message = f"`tool_choice` names {request.required_tool!r}, but the tools are: {', '.join(names)}."
        raise InvalidRequest(message, "tool_choice")
    if len(set(names)) < len(names) or not all(names):
        raise InvalidRequest("Each tool needs a name of its own.", "tools")


def wants_thinking(request: ChatRequest) -> bool | None:
    """Returns whether the request turns reasoning on or off, or None if it leaves that to the template."""
    for switch in THINKING_SWITCHES:
        value = _parse_switch(request.template_variables.get(switch))
        if value is not None:
            return value
    if request.reasoning_effort is not None:
        return request.reasoning_effort not in _OFF
    return None if request.reasoning_budget is None else request.reasoning_budget > 0


def _template_variables(request: ChatRequest) -> dict[str, Any]:
    """Returns the request's template variables, with its reasoning settings added to them."""
    variables: dict[str, Any] = {}
    if request.reasoning_effort not in (None, *_OFF):
        variables["reasoning_effort"] = request.reasoning_effort
    variables |= request.template_variables
    wanted = wants_thinking(request)
    if wanted is not None:
        # Templates know the switch by either name, and would take the text "false" for true.
        for switch in THINKING_SWITCHES:
            if switch not in variables or _parse_switch(variables[switch]) is not None:
                variables[switch] = wanted
    return variables


def _parse_switch(value: object) -> bool | None:
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        return None


def _nearest_effort(wanted: str, accepted: tuple[str, ...]) -> str:
    """Returns the accepted level that is nearest to the wanted one. Of two that are as near, it is the higher."""
    return min(reversed(accepted), key=lambda level: abs(EFFORT_LEVELS.index(level) - EFFORT_LEVELS.index(wanted)))
