"""What chat and text completions share: the envelope around their choices."""

import secrets
import time
from abc import abstractmethod

from pydantic import Field

from llamaserve.api.encoding import Json, sse, to_json, warnings_field
from llamaserve.api.fields.body import Body
from llamaserve.api.fields.generation import GenerationBody
from llamaserve.api.replies.statistics import ProgressFields, timings
from llamaserve.api.replies.writer import Writer
from llamaserve.core.events import Accepted, Event, Finished, TokenLogprob, TokenProgress, Usage
from llamaserve.core.requests import Generation
from llamaserve.service.reply import Choice

_DONE = "data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesBody(GenerationBody):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ChoicesWriter(Writer):
    """Writes the envelope. A subclass gives the names of its objects, and what goes inside each choice."""

    id_prefix: str
    plain_object: str
    chunk_object: str
    empty_fields: Json  # of a chunk's choice that adds no text

    def __init__(self, body: ChoicesBody, request: Generation) -> None:
        super().__init__()
        self.body = body
        self._progress = ProgressFields(body)
        self._with_logprobs = request.top_logprobs is not None
        self._identity = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time())}
        self.reply.model = body.model  # until the server has found it
        self._chunk_start = ""  # the fields that every chunk starts with, encoded once

    @abstractmethod
    def plain_choice(self, index: int, choice: Choice) -> Json:
        """Returns the fields that hold a choice's text in a plain reply."""

    @abstractmethod
    def choice_frames(self, event: Event) -> str:
        """Returns the chunks for `Accepted` or a delta, and nothing for any other event."""

    @abstractmethod
    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json: ...

    def plain_reply(self) -> Json:
        reply = self.reply
        choices = [
            self._finished_choice(end, self.plain_choice(end.choice, reply.choice(end.choice))) for end in reply.ends
        ]
        return {**self._head(self.plain_object), "choices": choices, **self._totals(), **warnings_field(reply.notices)}

    def event_frames(self, event: Event) -> str:
        if isinstance(event, Accepted):
            self._chunk_start = f'data: {{{_members(self._head(self.chunk_object))},"choices":['
        elif isinstance(event, Finished):
            last = {"choices": [self._finished_choice(event, self.empty_fields)], "timings": timings(event)}
            return sse(self._head(self.chunk_object) | last | warnings_field(event.notices))
        elif isinstance(event, TokenProgress):
            progress = self._progress.prefill_fields(event)
            return self.chunk(event.choice, _members(self.empty_fields), progress) if progress else ""
        return self.choice_frames(event)

    def heartbeat(self) -> str:
        choice = {"index": self.reply.first_unfinished, **self.empty_fields, "logprobs": None, "finish_reason": None}
        return sse(self._head(self.chunk_object) | {"choices": [choice]})

    def closing(self) -> str:
        if not self.body.stream_options.include_usage:
            return _DONE
        return sse({**self._head(self.chunk_object), "choices": [], **self._totals()}) + _DONE

    def chunk(self, choice: int, fields: str, progress: Json | None = None) -> str:
        """Returns a chunk around a choice's encoded `fields`. It joins strings, since every token takes this path."""
        tokens = self.reply.choice(choice).take_logprobs()
        logprobs = to_json(self.logprobs(choice, tokens)) if tokens else "null"
        progress = progress or self._progress.decode_fields(choice)
        end = f",{_members(progress)}}}" if progress else "}"
        return f'{self._chunk_start}{{"index":{choice},{fields},"logprobs":{logprobs},"finish_reason":null}}]{end}\n\n'

    def _head(self, object_name: str) -> Json:
        return {**self._identity, "object": object_name, "model": self.reply.model}

    def _totals(self) -> Json:
        return {"usage": _usage(self.reply.usage), "timings": timings(self.reply.ends[0])}

    def _finished_choice(self, finished: Finished, fields: Json) -> Json:
        tokens = self.reply.choice(finished.choice).take_logprobs()
        return {
            "index": finished.choice,
            **fields,
            "logprobs": self.logprobs(finished.choice, tokens) if self._with_logprobs else None,
            "finish_reason": finished.reason,
            "stop_cause": finished.cause,
        }


def _members(fields: Json) -> str:
    """Returns an object's JSON without its braces."""
    return to_json(fields)[1:-1]


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.rejected_draft_tokens,
        },
    }
