"""Turns a worker's outputs into a request's events, and says why a reply ended early."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from llamaserve.chat.parsing.parser import ReplyParser
from llamaserve.core.events import Accepted, Event, Finished, FinishReason, Logprobs, Notice, Timings
from llamaserve.core.jobs import Finish, Output
from llamaserve.core.requests import ChatRequest
from llamaserve.service.jobs import Work

_CUT_SHORT = "max_tokens", "context_full", "loop"


@dataclass
class _ChoiceState:
    index: int
    parser: ReplyParser
    first_output: float | None = None
    blank: bool = True


class Relay:
    def __init__(self, work: Work, emit: Callable[[Event], None]) -> None:
        self.ends: list[Finished] = []
        self._work = work
        self._emit = emit
        self._choices = {
            job.id: _ChoiceState(index, work.turn.new_parser(index)) for index, job in enumerate(work.jobs)
        }
        self._began = time.perf_counter()

    def on_start(self) -> None:
        work = self._work
        prompt_tokens = sum(len(job.prompt) for job in work.jobs[:: work.request.choices])
        self._emit(Accepted(work.spec.name, prompt_tokens, work.context))

    def on_output(self, output: Output) -> None:
        choice = self._choices[output.job]
        if choice.first_output is None:
            choice.first_output = time.perf_counter()
        if output.logprobs:
            self._emit(Logprobs(choice.index, output.logprobs))
        if output.text:
            choice.blank = choice.blank and output.text.isspace()
            for delta in choice.parser.feed(output.text):
                self._emit(delta)
        if output.finish:
            timings = Timings(choice.first_output - self._began, time.perf_counter() - choice.first_output)
            self._finish(choice, output.finish, timings)

    def _finish(self, choice: _ChoiceState, finish: Finish, timings: Timings) -> None:
        cut_short = finish.cause in _CUT_SHORT
        for delta in choice.parser.close(cut_short=cut_short):
            self._emit(delta)
        usage = finish.usage
        if choice.index % self._work.request.choices:
            usage = replace(usage, prompt_tokens=0, cached_tokens=0)
        reason: FinishReason = "length" if cut_short else "tool_calls" if choice.parser.calls else "stop"
        notices = tuple(
            dict.fromkeys((*self._work.notices, *choice.parser.notices, *self._explain(finish, choice.blank)))
        )
        self.ends.append(Finished(choice.index, reason, finish.cause, finish.stop_string, usage, timings, notices))
        self._emit(self.ends[-1])

    def _explain(self, finish: Finish, blank: bool) -> Iterator[Notice]:
        work = self._work
        if finish.cause == "loop":
            yield Notice(
                "loop",
                "The reply was ended because it kept repeating itself. Try a higher temperature or a repeat_penalty; "
                "if the repeats are wanted, set `loop_guard: false` in the request or the catalog.",
            )
        if finish.cause == "context_full":
            yield Notice(
                "context_full",
                f"The reply was cut because it and the prompt filled the context of {work.context} tokens. "
                "Shorten the conversation, or raise `context` in the catalog.",
            )
        if finish.cause == "max_tokens" and work.request.max_tokens is None:
            yield Notice(
                "catalog_max_tokens",
                f"The reply was cut by `max_tokens: {work.spec.max_tokens}` in the catalog, since the request "
                "named no limit of its own.",
            )
        if finish.cause == "stop_string" and work.request.schema is not None:
            yield Notice(
                "schema_cut", "A stop string ended the reply before its JSON was whole. Remove it from `stop`."
            )
        if finish.still_thinking and finish.usage.completion_tokens:
            fix = "Allow more tokens" if finish.cause in _CUT_SHORT else "It ended there by itself. Try again"
            yield Notice(
                "spent_on_thinking",
                f"The model spent all {finish.usage.completion_tokens} tokens thinking, and gave no answer. "
                f"{fix}, or set a reasoning_budget.",
            )
        # An empty completion, infill or continuation only means that nothing was missing.
        if blank and isinstance(work.request, ChatRequest) and not work.request.continue_last:
            if finish.cause == "end_token":
                yield work.format.empty_reply()
            elif finish.cause == "stop_string":
                yield Notice("empty_reply", "The reply is empty because it began with one of the stop strings.")
