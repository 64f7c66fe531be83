"""What chat and text completions share: the envelope around their choices."""

import secrets
import time
from abc import abstractmethod

from llamaserve.api.encoding import Json, sse, to_json, warnings_field
from llamaserve.api.fields.body import Body
from llamaserve.api.fields.generation import TextBody
from llamaserve.api.replies.logprobs import PendingLogprobs
from llamaserve.api.replies.timings import ProgressFields, timings
from llamaserve.api.replies.writer import Writer
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, TokenLogprob, TokenProgress, Usage
from llamaserve.service.reply import Choice, Reply

_DONE = "data: [DONE]\n\n"


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesWriter(Writer):
    """Writes the envelope. A subclass gives the names of its objects, and what goes inside each choice."""

    id_prefix: str
    plain_object: str
    chunk_object: str
    empty_fields: Json  # of a chunk's choice that adds no text

    def __init__(self, options: StreamOptions, with_logprobs: bool, body: TextBody) -> None:
        self._progress = ProgressFields(body)
        self._with_logprobs = with_logprobs
        self._include_usage = options.include_usage
        self._identity = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time())}
        self._totals = Reply()  # gets no text events, since a stream needs only the model and the usage
        self._pending_logprobs = PendingLogprobs()
        self._head: Json = {}  # the fields that every chunk starts with
        self._chunk_start = ""  # the same, encoded once

    @abstractmethod
    def plain_choice(self, index: int, choice: Choice) -> Json:
        """Returns the fields that hold a choice's text in a plain reply."""

    @abstractmethod
    def choice_frames(self, event: Event) -> str:
        """Returns the chunks for `Accepted` or a delta, and nothing for any other event."""

    @abstractmethod
    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json: ...

    def plain_reply(self, reply: Reply) -> Json:
        endings = [choice.finished for choice in reply.choices if choice.finished]
        choices = [
            self._finished_choice(finished, self.plain_choice(finished.choice, choice), choice.logprobs)
            for choice, finished in zip(reply.choices, endings, strict=True)
        ]
        totals = {"usage": _usage(reply.usage), "timings": timings(endings[0]), **warnings_field(reply.notices)}
        return {**self._identity, "object": self.plain_object, "model": reply.model, "choices": choices, **totals}

    def frames(self, event: Event) -> str:
        if isinstance(event, Logprobs):
            self._pending_logprobs.hold(event)
        elif isinstance(event, Accepted):
            self._head = {**self._identity, "object": self.chunk_object, "model": event.model}
            self._chunk_start = f'data: {{{_members(self._head)},"choices":['
            self._totals.add(event)
        elif isinstance(event, Finished):
            self._totals.add(event)
            return self._last_chunk(event)
        elif isinstance(event, TokenProgress):
            progress = self._progress.prefill_fields(event)
            return self.chunk(event.choice, _members(self.empty_fields), progress) if progress else ""
        return self.choice_frames(event)

    def closing(self) -> str:
        if not self._include_usage:
            return _DONE
        first = next(choice.finished for choice in self._totals.choices if choice.finished)
        totals = {"usage": _usage(self._totals.usage), "timings": timings(first)}
        return sse({**self._head, "choices": [], **totals}) + _DONE

    def chunk(self, choice: int, fields: str, progress: Json | None = None) -> str:
        """Returns a chunk around a choice's encoded `fields`. It joins strings, since every token takes this path."""
        tokens = self._pending_logprobs.take(choice)
        logprobs = to_json(self.logprobs(choice, tokens)) if tokens else "null"
        progress = progress or self._progress.decode_fields(choice)
        end = f",{_members(progress)}}}" if progress else "}"
        return f'{self._chunk_start}{{"index":{choice},{fields},"logprobs":{logprobs},"finish_reason":null}}]{end}\n\n'

    def _last_chunk(self, finished: Finished) -> str:
        choice = self._finished_choice(finished, self.empty_fields, self._pending_logprobs.take(finished.choice))
        warnings = warnings_field(finished.notices)
        return sse({**self._head, "choices": [choice], "timings": timings(finished), **warnings})

    def _finished_choice(self, finished: Finished, fields: Json, tokens: list[TokenLogprob] | None) -> Json:
        return {
            "index": finished.choice,
            **fields,
            "logprobs": self.logprobs(finished.choice, tokens or []) if self._with_logprobs else None,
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
