"""How one model writes reasoning and tool calls, and what to expect of its reply to one request."""

from dataclasses import replace
from typing import Any

from llamaserve.chat.grammars.replies import chat_grammar
from llamaserve.chat.markers.detection import detect_channels, detect_tools
from llamaserve.chat.parsing.parser import ReplyShape
from llamaserve.chat.rendering.history import calls_as_text, results_as_text
from llamaserve.chat.rendering.renderer import Renderer
from llamaserve.chat.rendering.tool_prompt import with_tool_prompt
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


class ReplySyntax:
    def __init__(self, renderer: Renderer, vocabulary: VocabularyInfo) -> None:
        self.tools = detect_tools(renderer, vocabulary)
        self.channels = detect_channels(renderer, vocabulary)

    @property
    def markers(self) -> frozenset[str]:
        """The texts that the parser needs to see."""
        return frozenset(self.tools.format.markers | (self.channels.markers if self.channels else set()))

    def adapt(self, request: ChatRequest) -> ChatRequest:
        """The request as the template should see it."""
        _check_tool_choice(request)
        messages, notices = request.messages, request.notices
        tools = () if request.tool_choice == "none" else request.tools
        if not self.tools.writes_calls:
            messages = tuple(results_as_text([*calls_as_text(messages, self.tools.format)]))
        if tools and not self.tools.lists_tools:
            messages, tools = with_tool_prompt(request, messages, self.tools.format), ()
            notices += (_GENERIC_TOOLS,)
        if not self.channels and (request.reasoning_budget or _wants_thinking(request)):
            notices += (_NO_REASONING,)
        return replace(request, messages=messages, tools=tools, notices=notices, template_variables=_variables(request))

    def expect(self, request: ChatRequest, prompt: str) -> ReplyShape:
        """Takes the request as the client sent it, and the prompt that was rendered for it."""
        thinking = self._thinking(request, prompt)
        lead = self.channels.lead if self.channels and (thinking or not _written(request)) else ""
        if prompt.rstrip().endswith(lead):
            lead = ""
        return ReplyShape(
            channels=self.channels,
            thinking=thinking,
            format=self.tools.format,
            tools={} if request.tool_choice == "none" else {tool.name: tool.parameters for tool in request.tools},
            parallel_calls=request.parallel_calls,
            grammar=chat_grammar(request, self.tools.format, lead),
            is_json=request.schema is not None,
        )

    def _thinking(self, request: ChatRequest, prompt: str) -> ThinkingBlock | None:
        if self.channels is None:
            return None
        opener, closer = self.channels.opener, self.channels.closer
        inside = prompt.rstrip().endswith(opener)
        if written := _written(request):
            inside = written.startswith(opener) and closer not in written
            if not inside:
                return None
        elif request.continue_last:
            inside = prompt.rfind(opener) > prompt.rfind(closer)
        # A template that ignores the switch still gets its block closed at once.
        budget = 0 if _wants_thinking(request) is False else request.reasoning_budget
        return ThinkingBlock(opener, closer, inside, budget)


def _written(request: ChatRequest) -> str:
    """The beginning of the reply, where the client gives one."""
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


def _wants_thinking(request: ChatRequest) -> bool | None:
    """None where the request leaves it to the template."""
    for switch in ("enable_thinking", "thinking"):
        if isinstance(value := request.template_variables.get(switch), bool):
            return value
    if request.reasoning_effort is not None:
        return request.reasoning_effort != "none"
    return None if request.reasoning_budget is None else request.reasoning_budget > 0


def _variables(request: ChatRequest) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if (wanted := _wants_thinking(request)) is not None:
        variables = {"enable_thinking": wanted, "thinking": wanted}  # templates know the switch by either name
    if request.reasoning_effort not in (None, "none"):
        variables["reasoning_effort"] = request.reasoning_effort
    return variables | dict(request.template_variables)
