"""What chat and text completions share: the envelope around their choices."""

import secrets
import time
from abc import abstractmethod

from llamaserve.api.encoding import Json, sse, to_json, warnings
from llamaserve.api.fields.body import Body
from llamaserve.api.fields.generation import TextBody
from llamaserve.api.replies.logprobs import HeldLogprobs
from llamaserve.api.replies.timings import ProgressFields, timings
from llamaserve.api.replies.writer import Writer
from llamaserve.core.events import Accepted, Event, Finished, Logprobs, TokenLogprob, TokenProgress, Usage
from llamaserve.service.reply import Choice, Reply


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesWriter(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str
    no_text: str  # the fields of a chunk that adds nothing

    def __init__(self, options: StreamOptions, with_logprobs: bool, body: TextBody) -> None:
        self._progress = ProgressFields(body)
        self._with_logprobs = with_logprobs
        self._include_usage = options.include_usage
        self._identity = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time())}
        self._totals = Reply()  # is given no text, which a stream need not keep
        self._held = HeldLogprobs()
        self._chunk_start = ""

    @abstractmethod
    def whole_choice(self, index: int, choice: Choice) -> Json:
        """What the choice says, in a plain reply."""

    @abstractmethod
    def choice_frames(self, event: Event) -> str: ...

    @abstractmethod
    def logprobs(self, choice: int, tokens: list[TokenLogprob]) -> Json: ...

    def whole(self, reply: Reply) -> Json:
        endings = [choice.finished for choice in reply.choices if choice.finished]
        choices = [
            self._choice(finished, self.whole_choice(finished.choice, choice), choice.logprobs)
            for choice, finished in zip(reply.choices, endings, strict=True)
        ]
        totals = {"usage": _usage(reply.usage), "timings": timings(endings[0]), **warnings(reply.notices)}
        return {**self._identity, "object": self.whole_object, "model": reply.model, "choices": choices, **totals}

    def frames(self, event: Event) -> str:
        if isinstance(event, Logprobs):
            self._held.hold(event)
        elif isinstance(event, Accepted):
            head = to_json({**self._identity, "object": self.chunk_object, "model": event.model})
            self._chunk_start = f'data: {head[:-1]},"choices":['
            self._totals.add(event)
        elif isinstance(event, Finished):
            self._totals.add(event)
        elif isinstance(event, TokenProgress) and (progress := self._progress.of_prompt(event)):
            return self.chunk(event.choice, self.no_text, progress)
        return self.choice_frames(event)

    def closing(self) -> str:
        first = next(choice.finished for choice in self._totals.choices if choice.finished)
        usage = (
            f"{self._chunk_start}],{to_json({'usage': _usage(self._totals.usage), 'timings': timings(first)})[1:]}\n\n"
        )
        return (usage if self._include_usage else "") + "data: [DONE]\n\n"

    def chunk(self, choice: int, fields: str, beside: Json | None = None) -> str:
        """A chunk around fields that are JSON already. Every token takes this path, so nothing else is encoded."""
        tokens = self._held.take(choice)
        logprobs = to_json(self.logprobs(choice, tokens)) if tokens else "null"
        end = f",{to_json(beside)[1:]}" if (beside := beside or self._progress.of_text(choice)) else "}"
        return f'{self._chunk_start}{{"index":{choice},{fields},"logprobs":{logprobs},"finish_reason":null}}]{end}\n\n'

    def last_chunk(self, finished: Finished, fields: Json) -> str:
        choice = self._choice(finished, fields, self._held.take(finished.choice))
        head = {**self._identity, "object": self.chunk_object, "model": self._totals.model}
        return sse({**head, "choices": [choice], "timings": timings(finished), **warnings(finished.notices)})

    def _choice(self, finished: Finished, fields: Json, tokens: list[TokenLogprob] | None) -> Json:
        return {
            "index": finished.choice,
            **fields,
            "logprobs": self.logprobs(finished.choice, tokens or []) if self._with_logprobs else None,
            "finish_reason": finished.reason,
            "stop_cause": finished.cause,
        }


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
