"""Replies and errors in Anthropic's words."""

import secrets

from pydantic_core import from_json

from llamaserve.api.encoding import Json, sse, warnings
from llamaserve.api.http.errors import status_of
from llamaserve.api.replies.blocks import Block, BlockWriter
from llamaserve.core.errors import ContextOverflow, LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, Usage
from llamaserve.service.reply import Reply

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: LlamaserveError) -> Json:
    status, message = status_of(error), error.message
    if isinstance(error, ContextOverflow):  # Anthropic's clients match this wording and read its numbers
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context} maximum"
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": error.code}}


class MessageWriter(BlockWriter):
    def whole(self, reply: Reply) -> Json:
        finished = self.fold(reply.choices[0])
        content = [_content(block) for block in self.blocks]
        return (
            _message(reply.model, finished.usage)
            | _ending(finished)
            | warnings(finished.notices)
            | {"content": content}
        )

    def frames(self, event: Event) -> str:
        if isinstance(event, Accepted):
            return _event("message_start", message=_message(event.model, Usage(event.prompt_tokens)))
        frames = self.block_frames(event)
        if isinstance(event, Finished):
            frames += _event(
                "message_delta", delta=_ending(event), usage=_usage(event.usage), **warnings(event.notices)
            )
        return frames

    def closing(self) -> str:
        return _event("message_stop")

    def heartbeat(self) -> str:
        return _event("ping")

    def failure(self, error: LlamaserveError) -> str:
        return sse(anthropic_error(error), "error")

    def block_started(self, block: Block) -> str:
        return _event("content_block_start", index=block.index, content_block=_content(block))

    def block_grew(self, block: Block, text: str) -> str:
        kind, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def block_ended(self, block: Block) -> str:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        # Some clients send thinking back only if it came with a signature.
        return (
            _event("content_block_delta", index=block.index, delta={"type": "signature_delta", "signature": ""}) + stop
        )


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind, **fields}, kind)


def _message(model: str, usage: Usage) -> Json:
    identity = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    return {**identity, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}


def _content(block: Block) -> Json:
    match block.kind:
        case "text":
            return {"type": "text", "text": block.text}
        case "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        case "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(call: Block) -> object:
    """A call that was cut short gives what it has so far."""
    try:
        return from_json(
            call.text or "{}", allow_partial="trailing-strings" if call.cut else False, allow_inf_nan=False
        )
    except ValueError:
        return {"invalid_json": call.text}  # the client's check of the input then tells the model


def _ending(finished: Finished) -> Json:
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
