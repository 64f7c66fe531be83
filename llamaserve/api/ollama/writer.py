"""Ollama's replies: one JSON object a line."""

import time

from llamaserve.api.encoding import Json, from_json, json_line, timestamp, to_json, warnings_field
from llamaserve.api.http.errors import ollama_error
from llamaserve.api.replies.logprobs import PendingLogprobs, logprob_entries
from llamaserve.api.replies.writer import Writer
from llamaserve.core.errors import LlamaserveError
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, ReasoningDelta, TextDelta
from llamaserve.core.requests import ToolCall
from llamaserve.service.reply import Reply


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class LineWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, model: str, chat: bool) -> None:
        self._model = model  # as the client wrote it, since some clients compare the two
        self._chat = chat
        self._started = time.time()
        self._created = timestamp(self._started)
        self._logprobs = PendingLogprobs()
        self._calls = Reply()  # Ollama sends calls whole, so they wait here for the reply's end

    def line(self, text: str = "", thinking: str = "", calls: list[Json] | None = None) -> Json:
        """Returns one object of the reply, with any logprobs that wait for their text."""
        fields: Json = {"role": "assistant", "content": text} if self._chat else {"response": text}
        if thinking:
            fields["thinking"] = thinking
        if calls:
            fields["tool_calls"] = calls
        line: Json = {"model": self._model, "created_at": self._created, "done": False}
        tokens = self._logprobs.take(0)
        if tokens:
            line["logprobs"] = logprob_entries(tokens)
        return line | ({"message": fields} if self._chat else fields)

    def plain_reply(self, reply: Reply) -> Json:
        self._model = self._model or reply.model
        [choice] = reply.choices
        assert choice.finished
        calls, unfinished = _split_calls(choice.calls)
        self._logprobs.hold(Logprobs(0, tuple(choice.logprobs)))
        return self.line(choice.text + unfinished, choice.reasoning, calls) | self._done_fields(choice.finished)

    def frames(self, event: Event) -> str:
        match event:
            case TextDelta():
                return json_line(self.line(event.text))
            case ReasoningDelta():
                return json_line(self.line(thinking=event.text))
            case Logprobs():
                self._logprobs.hold(event)
            case Accepted():
                self._model = self._model or event.model
            case Finished():
                return self._calls_line() + json_line(self.line() | self._done_fields(event))
            case _:
                self._calls.add(event)
        return ""

    def heartbeat(self) -> str:
        return json_line(self.line())  # clients parse every line, even an empty one

    def failure(self, error: LlamaserveError) -> str:
        return json_line(ollama_error(error))

    def _calls_line(self) -> str:
        calls, unfinished = _split_calls([call for choice in self._calls.choices for call in choice.calls])
        return json_line(self.line(unfinished, calls=calls)) if calls or unfinished else ""

    def _done_fields(self, finished: Finished) -> Json:
        total = time.time() - self._started
        timings = finished.timings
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
            **warnings_field(finished.notices),
        }


def _split_calls(calls: list[ToolCall]) -> tuple[list[Json], str]:
    """Returns the complete calls, and as text those that were cut short, since Ollama's arguments must be an object."""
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
