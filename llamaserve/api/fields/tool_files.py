"""Replaces the files that an agent's tools return with text.

An agent can't take a file out of its history, so a 400 would end the whole conversation.
Few APIs take a file in a tool's result, so agents also put it beside the result, or in a user message after it.
"""

from collections.abc import Callable
from dataclasses import replace

from pydantic import BeforeValidator

from llamaserve.api.encoding import Json
from llamaserve.api.fields.content import PICTURE_TYPES, TEXT_TYPES, extract_text, picture_source
from llamaserve.core.events import Notice
from llamaserve.core.pictures import STAND_IN
from llamaserve.core.requests import ChatRequest

_LEFT_OUT = Notice("ignored_content", "A file in a tool's result was left out: this server reads text and pictures.")
_SUPPORTED_TYPES = (*TEXT_TYPES, "thinking", "reasoning", "redacted_thinking", "tool_result")


def tool_files_as_text(is_result: Callable[[Json], bool]) -> BeforeValidator:
    """Returns a validator for a dialect's list of messages, where `is_result` recognises a tool's result."""
    return BeforeValidator(lambda messages: _replace_tool_files(messages, is_result))


def _replace_tool_files(messages: object, is_result: Callable[[Json], bool]) -> object:
    """Returns the messages' JSON with text in place of each file between a tool's result and the next reply."""
    if not isinstance(messages, list):
        return messages
    changed, follows_result = [], False
    for message in messages:
        if not isinstance(message, dict):
            return messages  # validation will refuse it
        if message.get("role") == "assistant":
            follows_result = False
        elif is_result(message):
            follows_result = True
        if follows_result and isinstance(message.get("content"), list):
            changed.append(message | {"content": [_replace_file(part) for part in message["content"]]})
        else:
            changed.append(message)
    return changed


def add_file_notice(request: ChatRequest) -> ChatRequest:
    """Adds the warning that a file was left out, if a message has the stand-in for one."""
    if any(STAND_IN in message.content for message in request.messages if message.role != "assistant"):
        return replace(request, notices=(*request.notices, _LEFT_OUT))
    return request


def _replace_file(part: object) -> object:
    """Returns a supported part as it is, and any other as its text or as the stand-in."""
    if not isinstance(part, dict) or part.get("type") in (None, *_SUPPORTED_TYPES):
        return part
    if part["type"] in PICTURE_TYPES:
        source = picture_source(part)
        if source.get("url") or source.get("data"):
            return part
    text = extract_text(part)
    return {"type": "text", "text": STAND_IN if text is None else text}
