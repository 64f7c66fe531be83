"""Warns when a reply ended early, is unfinished or is empty. The warnings quote nothing of the request."""

from collections.abc import Iterator
from dataclasses import dataclass

from llamaserve.chat.format import ChatFormat
from llamaserve.core.events import Notice
from llamaserve.core.jobs import Finish
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.requests import ChatRequest, TextRequest

CUT_SHORT = "max_tokens", "context_full", "loop"


@dataclass(frozen=True)
class EndingNotices:
    request: TextRequest
    spec: ModelSpec
    format: ChatFormat
    context: int

    def explain(self, finish: Finish, *, is_empty: bool, has_calls: bool) -> Iterator[Notice]:
        """Yields the warnings for one finished reply.

        `is_empty` says that the reply has no call, and no text but blanks and reasoning.
        """
        yield from self._explain_limit(finish)
        if self.request.schema is not None and not has_calls:
            yield from self._explain_cut_json(finish)
        if is_empty:
            yield from self._explain_empty(finish)

    def _explain_limit(self, finish: Finish) -> Iterator[Notice]:
        if finish.cause == "loop":
            yield Notice(
                "loop",
                "The reply was ended because it kept repeating itself. Try a higher temperature or a repeat_penalty; "
                "if the repeats are wanted, set `loop_guard: false` in the request or the catalog.",
            )
        if finish.cause == "context_full":
            yield Notice(
                "context_full",
                f"The reply was cut because it and the prompt filled the context of {self.context} tokens. "
                "Shorten the conversation, or raise `context` in the catalog.",
            )
        if finish.cause == "max_tokens" and self.request.max_tokens is None:
            yield Notice(
                "catalog_max_tokens",
                f"The reply was cut by `max_tokens: {self.spec.max_tokens}` in the catalog, since the request "
                "named no limit of its own.",
            )

    def _explain_cut_json(self, finish: Finish) -> Iterator[Notice]:
        """Warns of unfinished JSON. Only an end token or the grammar itself ends a reply after a whole value."""
        if finish.cause == "stop_string":
            source = self._stop_source(finish)
            message = f"A stop string ended the reply before its JSON was whole. Remove it from {source}."
        elif finish.cause in CUT_SHORT:
            message = f"The reply ended by `{finish.cause}` before its JSON was whole. Allow more tokens."
        elif finish.end_text is not None:
            message = f"The model wrote the end marker {finish.end_text!r} before its JSON was whole. Try again."
        else:
            return
        yield Notice("schema_cut", message)

    def _explain_empty(self, finish: Finish) -> Iterator[Notice]:
        tokens = finish.usage.completion_tokens
        has_reasoned = finish.usage.reasoning_tokens > 0
        is_cut = finish.cause in CUT_SHORT
        if not tokens:  # none were asked for
            return
        if finish.still_thinking or (has_reasoned and is_cut):
            fix = "Allow more tokens" if is_cut else "It ended there by itself. Try again"
            message = (
                f"The model spent all {tokens} tokens thinking, and gave no answer. {fix}, or set a reasoning_budget."
            )
            yield Notice("spent_on_thinking", message)
        elif finish.cause == "stop_string":
            source = self._stop_source(finish)
            yield Notice("empty_reply", f"The reply is empty because it began with a stop string from {source}.")
        elif not self._expects_answer:
            return
        elif finish.cause == "max_tokens":
            message = f"The limit of {tokens} tokens was reached before the model wrote any text. Allow more tokens."
            yield Notice("empty_reply", message)
        elif finish.cause == "grammar":
            yield Notice("empty_reply", "The reply is empty since its grammar or regex was complete without any text.")
        elif finish.cause == "end_token" and has_reasoned:
            fix = "Allow it more reasoning" if finish.budget_spent else "Try again, or turn thinking off"
            closed = ", which the server closed at its budget" if finish.budget_spent else ""
            message = f"The model ended its reply after its reasoning{closed}, and gave no answer. {fix}."
            yield Notice("empty_reply", message)
        elif finish.cause == "end_token":
            yield self.format.empty_reply()

    @property
    def _expects_answer(self) -> bool:
        """Whether an empty reply is a fault. A completion, infill or continuation may have nothing to add."""
        request = self.request
        return isinstance(request, ChatRequest) and not (request.continue_last and request.messages[-1].content.strip())

    def _stop_source(self, finish: Finish) -> str:
        """Says whether the stop string came from the request or from the catalog."""
        if finish.stop_string in self.request.stop:
            return "the request's `stop`"
        return f"the model's `stop` ({self.spec.origins.get('stop', 'catalog')})"
