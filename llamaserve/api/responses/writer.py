"""Replies as a response's output items, and as the events that build them."""

import secrets
import time
from collections.abc import Callable
from itertools import count

from llamaserve.api.encoding import Json, sse, warnings
from llamaserve.api.fields.body import ignored
from llamaserve.api.replies.blocks import Block, BlockWriter
from llamaserve.api.replies.timings import ProgressFields, timings
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.api.responses.echo import echo, sampling_fields
from llamaserve.api.responses.stored import ID_LENGTH
from llamaserve.api.responses.tools import to_custom_input
from llamaserve.core.errors import ContextOverflow, LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, TokenProgress, Usage
from llamaserve.service.reply import Reply

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}
_NOT_STORED = ignored("store", "the conversation is larger than the server's `response_store`")


class ResponseWriter(BlockWriter):
    def __init__(self, body: ResponsesBody, keep: Callable[[Json], bool]) -> None:
        super().__init__()
        self._keep = keep
        self._progress = ProgressFields(body)
        self._toolbox = body.toolbox
        self._token = secrets.token_hex(ID_LENGTH // 2)
        self._sequence = count()
        self._response: Json = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage", "completed_at"]),
            **echo(body),
        }

    def whole(self, reply: Reply) -> Json:
        self._response |= {"model": reply.model, **sampling_fields(reply.sampling)}
        return self._ended(self.fold(reply.choices[0]))

    def opening(self) -> str:
        return self._event("created", response=self._response) + self.heartbeat()

    def heartbeat(self) -> str:
        return self._event("in_progress", response=self._response)  # Codex's idle timer doesn't see comments

    def frames(self, event: Event) -> str:
        if isinstance(event, Accepted):
            self._response |= {"model": event.model, **sampling_fields(event.sampling)}
        if isinstance(event, TokenProgress) and (progress := self._progress.of_prompt(event)):
            return self._event("in_progress", response=self._response, **progress)
        frames = self.block_frames(event)
        if isinstance(event, Finished):
            response = self._ended(event)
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
        return added + self._text_event("content_part.added", block, part=_part(block))

    def block_grew(self, block: Block, text: str) -> str:
        if block.kind != "call":
            return self._text_event(
                f"{_TEXT_TYPES[block.kind]}.delta", block, delta=text, logprobs=[], **self._progress.of_text(0)
            )
        if self._toolbox.origin(block.name).custom:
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
            frames += self._text_event("content_part.done", block, part=_part(block))
        return frames + self._event("output_item.done", output_index=block.index, item=item)

    def _ended(self, finished: Finished) -> Json:
        cut = finished.reason == "length"
        response = self._response | {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": _usage(finished.usage),
            "stop_cause": finished.cause,
            **warnings(finished.notices),
        }
        if self._keep(response) or not response["store"]:
            return response
        return response | {"store": False} | warnings([*finished.notices, _NOT_STORED])

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.cut else "completed"}
        match block.kind:
            case "text":
                return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
            case "reasoning":
                return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
            case "call":
                return {**item, "call_id": block.call_id, **self._call(block)}

    def _call(self, block: Block) -> Json:
        origin = self._toolbox.origin(block.name)
        names = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
        if origin.custom:
            return {"type": "custom_tool_call", **names, "input": to_custom_input(block.text)}
        return {"type": "function_call", **names, "arguments": block.text}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}{block.index}"

    def _text_event(self, kind: str, block: Block, **fields: object) -> str:
        return self._item_event(kind, block, content_index=0, **fields)

    def _item_event(self, kind: str, block: Block, **fields: object) -> str:
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, f"response.{kind}")


def _part(block: Block) -> Json:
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
