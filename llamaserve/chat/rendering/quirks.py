"""The ways in which templates differ, and a conversation as one of them wants it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Self

from llamaserve.chat.rendering import history
from llamaserve.chat.rendering.tool_schemas import with_hidden_described
from llamaserve.core.requests import Message, Tool, ToolCall

_MOST_DEPTH = 64  # of a call's arguments; they are a string in the request, so its limit on nesting misses them


@dataclass(frozen=True)
class Quirks:
    """What a template needs done for it. The defaults leave a conversation as it is."""

    content_as_parts: bool = False
    every_variable: bool = False  # it fails on a variable that is not set
    reasoning_key: str = "reasoning_content"
    reasoning_as_part: bool = False
    always_reasoning: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False
    end_of_turn: str = ""  # what `text_joined_to_calls` has to take out
    hidden: frozenset[str] = frozenset()  # what it leaves out of a tool's schema
    steps: frozenset[history.Step] = frozenset()

    def plus(self, *steps: history.Step) -> Self:
        return replace(self, steps=self.steps | {*steps})

    def messages(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[dict[str, Any]]:
        for step in _ORDER:
            if step in self.steps or step is history.pair_results:
                messages = list(step(messages))
        return [self._message(message, variables) for message in messages]

    def variables(self, tools: Sequence[Tool]) -> dict[str, Any]:
        entries = [_tool(with_hidden_described(tool, self.hidden) if self.hidden else tool) for tool in tools]
        if not self.every_variable:
            return {"tools": entries or None}
        functions = json.dumps([entry["function"] for entry in entries], indent=2, ensure_ascii=False)
        return {"tools": entries, "functions": functions, "datetime": f"{date.today():%b %d %Y}"}

    def _message(self, message: Message, variables: Mapping[str, Any]) -> dict[str, Any]:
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
            "tool_calls": [self._call(call) for call in message.calls],
            "tool_call_id": message.call_id,
            "name": message.name,
        }
        # Templates test for a key, so an empty list of calls would read as a call.
        return entry | {key: value for key, value in optional.items() if value}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = as_object(call.arguments)
        shown = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": shown}}


def _tool(tool: Tool) -> dict[str, Any]:
    parameters = {**tool.parameters} or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def as_object(arguments: str) -> dict[str, Any]:
    """A call that was cut short has no object to show, so its text is shown as one argument."""
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        value = arguments
    if _is_too_deep(value):
        value = arguments
    return value if isinstance(value, dict) else {"arguments": value}


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MOST_DEPTH):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))]
        if not (level := [child for children in nested for child in children]):
            return False
    return True


_ORDER: tuple[history.Step, ...] = (
    history.pair_results,
    history.developer_as_system,
    history.calls_as_text,
    history.results_as_text,
    history.stray_results_as_text,
    history.system_first,
    history.one_system,
    history.fold_late_system,
    history.system_as_user,
    history.system_as_user_mid_turn,
    history.merge_repeats,
    history.user_first,
    history.one_call_a_turn,
    history.text_before_calls,
    history.text_joined_to_calls,
    history.answer_results,
    history.short_ids,
)
