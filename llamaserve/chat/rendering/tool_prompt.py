"""Writes tools, documents and earlier calls into the messages, where the template would leave them out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llamaserve.chat.parsing.formats import CallFormat, Keywords, Tags
from llamaserve.chat.parsing.literals import to_json
from llamaserve.chat.parsing.patterns import GAP, fill
from llamaserve.core.requests import ChatRequest, JsonSchema, Message, ToolCall

END_OF_RESULT = "\n</tool_response>"

_EXAMPLE = ToolCall("call1", "tool_name", '{"argument_name": "value"}')
_INSTRUCTIONS = """\
You have these tools:
{tools}

To use one, write a call in exactly this form, then stop and wait for its result:
{example}

{demand}"""


def add_tool_prompt(request: ChatRequest, messages: Sequence[Message], format: CallFormat) -> tuple[Message, ...]:
    """Describes the request's tools, and how to call them, in the system message."""
    tools = [_json({"name": t.name, "description": t.description, "parameters": t.parameters}) for t in request.tools]
    demand = "If no tool is needed, or you have the result, answer in plain words."
    if request.tool_choice == "required":
        demand = f"Call {request.required_tool or 'a tool'} now."
    elif request.schema is not None:
        demand = ""
    text = _INSTRUCTIONS.format(tools="\n".join(tools), example=write_calls(format, [_EXAMPLE]), demand=demand)
    return _append_to_system(messages, text.rstrip())


def add_answer_schema(messages: Sequence[Message], schema: JsonSchema) -> tuple[Message, ...]:
    """Describes the answer's schema in the system message, or a model would take a call for the only way to reply."""
    text = "If no tool is needed, or you have the result, call nothing more, and answer with JSON of this schema:"
    return _append_to_system(messages, f"{text}\n{_json(schema)}")


def add_answer_reminders(request: ChatRequest, messages: Sequence[Message]) -> tuple[Message, ...]:
    """Follows each tool result with a line that asks for the answer.

    A small model that was not trained for this format takes a result as a cue to write its call again. Naming tools or
    calls in the line makes that worse.
    """
    how = "as JSON" if request.schema is not None else "in your own words"
    reminder = f"\n\nIf that is enough, tell me the answer now {how}."
    return tuple(
        replace(m, content=m.content + reminder) if m.role == "user" and m.content.endswith(END_OF_RESULT) else m
        for m in messages
    )


def add_documents(messages: Sequence[Message], documents: Sequence[Mapping[str, Any]]) -> tuple[Message, ...]:
    return _append_to_system(messages, "\n".join(["Use these documents to answer:", *map(_json, documents)]))


def _append_to_system(messages: Sequence[Message], text: str) -> tuple[Message, ...]:
    if messages and messages[0].role in ("system", "developer"):
        return replace(messages[0], content=f"{messages[0].content}\n\n{text}"), *messages[1:]
    return Message("system", text), *messages


def write_calls(format: CallFormat, calls: Sequence[ToolCall]) -> str:
    """Returns the calls as a model would write them in this format."""
    pattern = fill(format.calls[0], object=format.object)
    written = [
        fill(pattern, name=call.name, arguments=_write_arguments(format, call.arguments), id=str(index))
        for index, call in enumerate(calls)
    ]
    return fill(format.before) + format.between.join(written) + fill(format.after)


def _write_arguments(format: CallFormat, text: str) -> str:
    notation = format.arguments
    strict = to_json(text or "{}")
    if notation is None or not strict or not strict.startswith("{"):
        return strict or text
    try:
        arguments = json.loads(strict)
    except ValueError:  # an integer of thousands of digits
        return text
    if isinstance(notation, Keywords):
        return _write_keywords(notation, arguments)
    return "".join(_write_tagged(notation, key, value) + GAP for key, value in arguments.items())


def _write_tagged(tags: Tags, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    return fill(tags.argument, key=key, value=value if is_string else _json(value), is_string=_json(is_string), id="0")


def _write_keywords(notation: Keywords, arguments: dict[str, Any]) -> str:
    members = (key + notation.assign + write_value(notation, value) for key, value in arguments.items())
    return notation.open + notation.comma.join(members) + notation.close


def write_value(notation: Keywords, value: Any) -> str:
    if notation.quote and isinstance(value, str):
        return notation.quote + value + notation.quote
    if notation.quote and isinstance(value, dict):
        return _write_keywords(notation, value)
    if notation.quote and isinstance(value, list):
        return f"[{notation.comma.join(write_value(notation, item) for item in value)}]"
    return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
