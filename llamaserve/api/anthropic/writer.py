"""Writes replies in Anthropic's form."""

import secrets
from typing import Literal

from pydantic_core import from_json

from llamaserve.api.encoding import Json, sse, warnings_field
from llamaserve.api.http.errors import anthropic_error
from llamaserve.api.replies.writer import BlockWriter
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Accepted, ArgumentsDelta, Delta, Event, Finished, ReasoningDelta, TextDelta, Usage
from llamaserve.service.reply import Block

_DELTAS = {  # for each kind of block, its delta's type and the field that holds the text
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}

_EMPTY_DELTAS: dict[str, Delta] = {
    "text": TextDelta(0, ""),
    "reasoning": ReasoningDelta(0, ""),
    "call": ArgumentsDelta(0, 0, ""),
}


class MessageWriter(BlockWriter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._accepted = Accepted(model, prompt_tokens=0, context=0)  # a stand-in while the model loads
        self._has_started = False

    def plain_reply(self) -> Json:
        [finished] = self.reply.ends
        content = [_content_block(block) for block in self.reply.choices[0].blocks]
        message = _empty_message(self.reply.model, finished.usage) | {"content": content}
        return message | _stop_fields(finished) | warnings_field(finished.notices)

    def event_frames(self, event: Event) -> str:
        if isinstance(event, Accepted):
            self._accepted = event
            return self._start_once()
        frames = self.block_frames(event)
        if isinstance(event, Finished):
            warnings = warnings_field(event.notices)
            frames += _event("message_delta", delta=_stop_fields(event), usage=_usage(event.usage), **warnings)
        return frames

    def closing(self) -> str:
        return _event("message_stop")

    def heartbeat(self) -> str:
        """Adds nothing to the open block, and opens the likeliest one if need be. Anthropic's clients drop a ping."""
        kind = "reasoning" if self._accepted.may_reason else "text"
        nothing = _EMPTY_DELTAS[self._open_block.kind if self._open_block else kind]
        return self._start_once() + _event("ping") + self.frames(nothing)

    def failure(self, error: LlamaserveError) -> str:
        return sse(anthropic_error(error), "error")

    def block_started(self, block: Block) -> str:
        return _event("content_block_start", index=block.index, content_block=_content_block(block))

    def block_grew(self, block: Block, text: str) -> str:
        kind, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def block_ended(self, block: Block) -> str:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        # Some clients send thinking back only if it came with a signature.
        signature = {"type": "signature_delta", "signature": ""}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def _start_once(self) -> str:
        if self._has_started:
            return ""
        self._has_started = True
        return _event(
            "message_start", message=_empty_message(self._accepted.model, Usage(self._accepted.prompt_tokens))
        )


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind, **fields}, kind)


def _empty_message(model: str, usage: Usage) -> Json:
    identity = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    return {**identity, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def _content_block(block: Block) -> Json:
    match block.kind:
        case "text":
            return {"type": "text", "text": block.text}
        case "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _tool_input(block)}


def _tool_input(call: Block) -> object:
    """Returns a call's parsed arguments, or as much as there is of a call that was cut short."""
    partial: Literal["trailing-strings", "off"] = "trailing-strings" if call.is_truncated else "off"
    try:
        return from_json(call.text or "{}", allow_partial=partial, allow_inf_nan=False)
    except ValueError:
        return {"invalid_json": call.text}  # the client's check of the input then tells the model


def _stop_fields(finished: Finished) -> Json:
    if finished.reason == "tool_calls":
        reason = "tool_use"
    elif finished.reason == "length":
        reason = "model_context_window_exceeded" if finished.cause == "context_full" else "max_tokens"
    else:
        reason = "stop_sequence" if finished.cause == "stop_string" else "end_turn"
    sequence = finished.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": sequence, "stop_cause": finished.cause}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic counts the cached ones apart
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
