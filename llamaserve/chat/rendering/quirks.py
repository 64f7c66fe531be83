"""The ways in which templates differ, and a conversation as one of them wants it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.sandbox import Template, TemplateFailed
from llamaserve.chat.rendering.tool_schemas import describe_omitted
from llamaserve.core.requests import ChatRequest, Message, Tool, ToolCall

_MAX_DEPTH = 64  # of a call's arguments; they are a string in the request, so its limit on nesting misses them


@dataclass(frozen=True)
class Quirks:
    """What must be done to a conversation for one template. By default, results are only paired with their calls."""

    content_as_parts: bool = False  # it takes `content` only as a list of parts
    every_variable: bool = False  # it fails on a variable that is not set
    reasoning_key: str = "reasoning_content"
    reasoning_as_part: bool = False
    always_reasoning: bool = False  # it fails on an assistant message without the reasoning key
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # it wants `content: null` in a message with calls and no text
    end_of_turn: str = ""  # what `text_joined_to_calls` has to take out
    omitted: frozenset[str] = frozenset()  # what it leaves out of a tool's schema
    steps: frozenset[history.Step] = frozenset({history.pair_results})

    def plus(self, *steps: history.Step) -> Self:
        return replace(self, steps=self.steps | {*steps})

    def render(self, template: Template, request: ChatRequest) -> str:
        """Returns the template's prompt for a conversation, after these changes to it."""
        messages = request.messages
        for step in _ORDER:
            if step in self.steps:
                messages = tuple(step(messages))
        entries = [self._message_entry(message, request.template_variables) for message in messages]
        variables = {**request.template_variables, **self._tool_variables(request.tools)}
        text = template.render(entries, **variables | {"add_generation_prompt": request.opens_reply})
        return text.replace(history.JOIN_MARK + self.end_of_turn, "").replace(history.JOIN_MARK, "")

    def try_render(self, template: Template, request: ChatRequest) -> str:
        """Works like `render`, but returns nothing if the template refuses the conversation."""
        try:
            return self.render(template, request)
        except TemplateFailed:
            return ""

    def _tool_variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """Returns the template's `tools` variable, and any others that it can't do without."""
        entries = [_tool_entry(describe_omitted(tool, self.omitted) if self.omitted else tool) for tool in tools]
        if not self.every_variable:
            return {"tools": entries or None}
        functions = json.dumps([entry["function"] for entry in entries], indent=2, ensure_ascii=False)
        return {"tools": entries, "functions": functions, "datetime": f"{date.today():%b %d %Y}"}

    def _message_entry(self, message: Message, variables: Mapping[str, Any]) -> dict[str, Any]:
        content: object = message.content
        if self.reasoning_as_part and message.reasoning:
            content = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]
        elif self.null_beside_calls and message.calls and not message.content:
            content = None
        elif self.content_as_parts:
            # A part is also where a translation model looks for its languages.
            content = [{**variables, "type": "text", "text": message.content}]
        entry = {"role": message.role, "content": content}
        if self.always_reasoning and message.role == "assistant":
            entry[self.reasoning_key] = ""
        optional = {
            self.reasoning_key: message.reasoning,
            "tool_calls": [self._call_entry(call) for call in message.calls],
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        # Templates test for a key, so an empty list of calls would read as a call.
        return entry | {key: value for key, value in optional.items() if value}

    def _call_entry(self, call: ToolCall) -> dict[str, Any]:
        arguments = parse_arguments(call.arguments)
        shown = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": shown}}


def _tool_entry(tool: Tool) -> dict[str, Any]:
    parameters = {**tool.parameters} or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Returns a call's arguments as a dict. Anything else, such as JSON that was cut short, becomes one argument."""
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        value = arguments
    if _is_too_deep(value):
        value = arguments
    return value if isinstance(value, dict) else {"arguments": value}


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))]
        level = [child for children in nested for child in children]
        if not level:
            return False
    return True


# The order in which steps are applied.
_ORDER: tuple[history.Step, ...] = (
    history.pair_results,
    history.developer_as_system,
    history.calls_as_text,
    history.results_as_text,
    history.stray_results_as_text,
    history.add_empty_system,
    history.merge_leading_system,
    history.fold_late_system,
    history.system_as_user,
    history.system_as_user_mid_turn,
    history.merge_same_role,
    history.add_empty_first_user,
    history.split_parallel_calls,
    history.text_before_calls,
    history.text_joined_to_calls,
    history.add_answer_after_results,
    history.shorten_call_ids,
)
