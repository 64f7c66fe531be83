"""Writes a reply as a response object, and as the events that build it."""

import secrets
import time
from collections.abc import Callable
from itertools import count

from llamaserve.api.encoding import Json, sse, warnings_field
from llamaserve.api.fields.body import ignored
from llamaserve.api.replies.statistics import ProgressFields, timings
from llamaserve.api.replies.writer import BlockWriter
from llamaserve.api.responses.body import AllowedTools, NamedTool, ResponsesBody
from llamaserve.api.responses.stored import ID_LENGTH
from llamaserve.api.responses.tools import to_custom_input
from llamaserve.core.errors import ContextOverflow, LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, TokenProgress, Usage
from llamaserve.core.sampling import Sampling
from llamaserve.service.reply import Block

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}
_NOT_STORED = ignored("store", "the conversation is larger than the server's `response_store`")
_EFFORTS = ("none", "low", "medium", "high", "xhigh")  # those that the Open Responses schema allows


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, store: Callable[[Json], bool]) -> None:
        super().__init__()
        self._store = store
        self._progress = ProgressFields(body)
        self._toolbox = body.toolbox
        self._id = secrets.token_hex(ID_LENGTH // 2)
        self._sequence = count()
        self._response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage", "completed_at"]),
            **_echoed_fields(body),
        }

    def plain_reply(self) -> Json:
        self._response |= {"model": self.reply.model, **_sampling_fields(self.reply.sampling)}
        return self._finish_and_store(self.reply.ends[0])

    def opening(self) -> str:
        return self._event("created", response=self._response) + self.heartbeat()

    def heartbeat(self) -> str:
        return self._event("in_progress", response=self._response)  # Codex's idle timer doesn't see comments

    def event_frames(self, event: Event) -> str:
        if isinstance(event, Accepted):
            self._response |= {"model": event.model, **_sampling_fields(event.sampling)}
        if isinstance(event, TokenProgress):
            progress = self._progress.prefill_fields(event)
            return self._event("in_progress", response=self._response, **progress) if progress else ""
        frames = self.block_frames(event)
        if isinstance(event, Finished):
            response = self._finish_and_store(event)
            frames += self._event(response["status"], response=response, timings=timings(event))
        return frames

    def fails_in_stream(self, error: LlamaserveError) -> bool:
        return isinstance(error, ContextOverflow)  # where Codex looks for it

    def failure(self, error: LlamaserveError) -> str:
        problem = {"code": error.code, "message": error.message}
        return self._event("failed", response=self._response | {"status": "failed", "error": problem})

    def block_started(self, block: Block) -> str:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        added = self._event("output_item.added", output_index=block.index, item=item | {"content": []})
        return added + self._text_event("content_part.added", block, part=_content_part(block))

    def block_grew(self, block: Block, text: str) -> str:
        if block.kind != "call":
            progress = self._progress.decode_fields(0)
            return self._text_event(f"{_TEXT_TYPES[block.kind]}.delta", block, delta=text, logprobs=[], **progress)
        if self._toolbox.client_tool(block.name).custom:
            return ""  # its input is known once the JSON around it has closed
        return self._item_event("function_call_arguments.delta", block, delta=text)

    def block_ended(self, block: Block) -> str:
        item = self._item(block)
        if item["type"] == "function_call":
            frames = self._item_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":
            frames = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            frames += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            frames = self._text_event(f"{_TEXT_TYPES[block.kind]}.done", block, text=block.text, logprobs=[])
            frames += self._text_event("content_part.done", block, part=_content_part(block))
        return frames + self._event("output_item.done", output_index=block.index, item=item)

    def _finish_and_store(self, finished: Finished) -> Json:
        is_cut = finished.reason == "length"
        response = self._response | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.reply.choices[0].blocks],
            "usage": _usage(finished.usage),
            "stop_cause": finished.cause,
            **warnings_field(finished.notices),
        }
        if self._store(response) or not response["store"]:
            return response
        return response | {"store": False} | warnings_field([*finished.notices, _NOT_STORED])

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_truncated else "completed"}
        match block.kind:
            case "text":
                return {**item, "type": "message", "role": "assistant", "content": [_content_part(block)]}
            case "reasoning":
                return {**item, "type": "reasoning", "summary": [], "content": [_content_part(block)]}
            case "call":
                return {**item, "call_id": block.call_id, **self._call_fields(block)}

    def _call_fields(self, block: Block) -> Json:
        tool = self._toolbox.client_tool(block.name)
        names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.custom:
            return {"type": "custom_tool_call", **names, "input": to_custom_input(block.text)}
        return {"type": "function_call", **names, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _text_event(self, kind: str, block: Block, **fields: object) -> str:
        return self._item_event(kind, block, content_index=0, **fields)

    def _item_event(self, kind: str, block: Block, **fields: object) -> str:
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, f"response.{kind}")


def _content_part(block: Block) -> Json:
    part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _echoed_fields(body: ResponsesBody) -> Json:
    """Returns what a response repeats of its request, with every field that the Open Responses schema requires."""
    given = body.raw_json
    effort = body.reasoning_effort or body.reasoning.effort
    return {
        **{name: given.get(name) for name in ("instructions", "safety_identifier", "prompt_cache_key")},
        **_sampling_fields(body),
        "previous_response_id": body.previous_response_id or None,
        "tools": [_echoed_tool(tool) for tool in given.get("tools") or ()],
        "tool_choice": _echoed_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tool_calls": body.max_tool_calls,
        "max_output_tokens": body.max_tokens if body.max_tokens >= 0 else None,
        "reasoning": {"effort": effort if effort in _EFFORTS else None, "summary": None},
        "text": {"format": _echoed_format(body)},
        "truncation": body.truncation or "disabled",
        "store": body.store,
        "metadata": body.metadata,
        "top_logprobs": 0,
        "background": False,
        "service_tier": "default",
    }


def _sampling_fields(sampling: Sampling) -> Json:
    return {name: getattr(sampling, name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")}


def _echoed_tool(tool: Json) -> Json:
    if (tool.get("type") or "function") != "function":
        return tool
    return {"description": None, "parameters": None, **tool, "type": "function", "strict": bool(tool.get("strict"))}


def _echoed_tool_choice(choice: str | NamedTool | AllowedTools) -> str | Json:
    if isinstance(choice, AllowedTools):
        return {"type": "allowed_tools", "mode": choice.mode, "tools": [*map(_echoed_tool_choice, choice.tools)]}
    return choice if isinstance(choice, str) else {"type": "function", **choice.model_dump(exclude_unset=True)}


def _echoed_format(body: ResponsesBody) -> Json:
    format = body.text.format
    if format.type != "json_schema":
        return {"type": format.type}
    extra = format.model_extra or {}
    named = {"name": extra.get("name", "response"), "description": extra.get("description")}
    return {"type": format.type, **named, "schema": None, "strict": bool(extra.get("strict"))}
