"""Turns what the readers find into deltas, holding back only what may yet turn out to be something else."""

import secrets
from dataclasses import dataclass, field, replace
from itertools import groupby

from llamaserve.core.events import ArgumentsDelta, CallStarted, Delta, Notice, ReasoningDelta, TextDelta
from llamaserve.core.requests import ToolCall

# A stream can't take a call back, so it is announced only once it is whole or has this many characters of arguments.
_PROBATION = 32

_MALFORMED = Notice(
    "malformed_tool_call",
    "The model wrote a tool call that does not parse or names a tool that was not offered. Its text is in the content.",
)
_SURPLUS = Notice(
    "surplus_tool_calls",
    "The model began more tool calls than `parallel_tool_calls` or `max_tool_calls` allows, so its reply ends there.",
)


@dataclass
class _OpenCall:
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    sent: int = 0  # of the pieces
    length: int = 0
    announced: bool = False


class DeltaBuilder:
    def __init__(self, choice: int, *, expects_calls: bool, most_calls: int | None) -> None:
        self.calls: list[ToolCall] = []  # those announced, with their arguments once they have ended
        self.has_broken_call = False  # it was announced, and did not end
        self.notices: set[Notice] = set()
        self._choice = choice
        self._expects_calls = expects_calls
        self._most_calls = most_calls
        self._is_over = False  # a call too many has begun
        self._deltas: list[Delta] = []
        self._blank: list[str] = []  # whitespace that is dropped if a call or the end of the reasoning comes next
        self._call = _OpenCall()

    def drain(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        merged: list[Delta] = []
        for _, group in groupby(deltas, type):
            first, *rest = group
            if isinstance(first, CallStarted):
                merged += [first, *rest]
            else:
                merged.append(replace(first, text="".join(getattr(delta, "text", "") for delta in [first, *rest])))
        return merged

    def reasoning(self, text: str) -> None:
        if text := self._hold_blank(text):
            self._deltas.append(ReasoningDelta(self._choice, text))

    def end_reasoning(self) -> None:
        self._blank.clear()

    def text(self, text: str) -> None:
        if not self._is_over and (text := self._hold_blank(text) if self._expects_calls else text):
            self._deltas.append(TextDelta(self._choice, text))

    def end_text(self) -> None:
        if self._blank and not self._is_over:
            self._deltas.append(TextDelta(self._choice, "".join(self._blank)))
            self._blank.clear()

    def begin_call(self) -> None:
        if len(self.calls) == self._most_calls:
            self._is_over = True
            self.notices.add(_SURPLUS)

    def name(self, name: str) -> None:
        self._call.name = name
        self.arguments("")

    def arguments(self, text: str) -> None:
        self._call.pieces.append(text)
        self._call.length += len(text)
        if self._call.length >= _PROBATION:
            self._release()

    def end_call(self) -> bool:
        """Sends the call as it stands. False if it has no name yet."""
        self._release()
        call, self._call = self._call, _OpenCall()
        if call.announced:
            self.calls[-1] = replace(self.calls[-1], arguments="".join(call.pieces))
        return bool(call.name)

    def reject_call(self, text: str, *, warn: bool) -> None:
        self.has_broken_call |= self._call.announced
        if (warn or self._call.announced) and not self._is_over:
            self.notices.add(_MALFORMED)
        self._call = _OpenCall()
        self.text(text)

    def _release(self) -> None:
        call = self._call
        if not call.name:
            return
        if not call.announced:
            self._blank.clear()
            self.begin_call()
            if self._is_over:
                return
            self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", call.name, ""))
            self._deltas.append(CallStarted(self._choice, len(self.calls) - 1, self.calls[-1].id, call.name))
            call.announced = True
        if text := "".join(call.pieces[call.sent :]):
            self._deltas.append(ArgumentsDelta(self._choice, len(self.calls) - 1, text))
        call.sent = len(call.pieces)

    def _hold_blank(self, text: str) -> str:
        body = text.rstrip()
        ready = "".join([*self._blank, body]) if body else ""
        if body:
            self._blank.clear()
        if len(body) < len(text):
            self._blank.append(text[len(body) :])
        return ready
