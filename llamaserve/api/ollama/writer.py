"""Ollama's replies: one JSON object a line."""

import time

from llamaserve.api.encoding import Json, from_json, timestamp, to_json, warnings
from llamaserve.api.replies.logprobs import HeldLogprobs, logprob_entries
from llamaserve.api.replies.writer import Writer
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, ReasoningDelta, TextDelta
from llamaserve.core.requests import ToolCall
from llamaserve.service.reply import Reply


def ollama_error(error: LlamaserveError) -> Json:
    return {"error": error.message, "code": error.code}


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class LineWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        self._model = model  # as the client spelled it, which some compare
        self._chat = chat
        self._started = time.time()
        self._created = timestamp(self._started)
        self._logprobs = HeldLogprobs()
        self._calls = Reply()  # Ollama sends calls whole, so they wait here for the reply's end

    def line(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        said: Json = {"role": "assistant", "content": text} if self._chat else {"response": text}
        if thinking:
            said["thinking"] = thinking
        if calls:
            said["tool_calls"] = calls
        line: Json = {"model": self._model, "created_at": self._created, "done": False}
        if tokens := self._logprobs.take(0):
            line["logprobs"] = logprob_entries(tokens)
        return line | ({"message": said} if self._chat else said)

    def whole(self, reply: Reply) -> Json:
        self._model = self._model or reply.model
        [choice] = reply.choices
        assert choice.finished
        calls, unfinished = _sort_calls(choice.calls)
        self._logprobs.hold(Logprobs(0, tuple(choice.logprobs)))
        return self.line(choice.text + unfinished, choice.reasoning, calls) | self._done(choice.finished)

    def frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return _framed(self.line(event.text))
            case ReasoningDelta():
                return _framed(self.line(thinking=event.text))
            case Logprobs():
                self._logprobs.hold(event)
            case Accepted():
                self._model = self._model or event.model
            case Finished():
                return self._held_calls() + _framed(self.line() | self._done(event))
            case _:
                self._calls.add(event)
        return ""

    def heartbeat(self) -> str:
        return _framed(self.line())  # clients parse every line, even an empty one

    def failure(self, error: LlamaserveError) -> str:
        return _framed(ollama_error(error))

    def _held_calls(self) -> str:
        calls, unfinished = _sort_calls([call for choice in self._calls.choices for call in choice.calls])
        return _framed(self.line(unfinished, calls=calls)) if calls or unfinished else ""

    def _done(self, finished: Finished) -> Json:
        total, timings = time.time() - self._started, finished.timings
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "stop_cause": finished.cause,
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(max(0, total - timings.prompt_seconds - timings.reply_seconds)),
            "prompt_eval_count": finished.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(timings.prompt_seconds),
            "eval_count": finished.usage.completion_tokens,
            "eval_duration": nanoseconds(timings.reply_seconds),
            **warnings(finished.notices),
        }


def _framed(line: Json) -> str:
    return to_json(line) + "\n"


def _sort_calls(calls: list[ToolCall]) -> tuple[list[Json], str]:
    """The whole calls, and as text those that were cut short, since Ollama's arguments must be an object."""
    whole: list[Json] = []
    unfinished = ""
    for call in calls:
        try:
            arguments = from_json(call.arguments)
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            whole.append({"id": call.id, "function": {"index": len(whole), "name": call.name, "arguments": arguments}})
        else:
            unfinished += f'{{"name": {to_json(call.name)}, "arguments": {call.arguments}'
    return whole, unfinished
