"""Turns what the readers find into deltas, holding back only what may yet turn out to be something else."""

import secrets
from dataclasses import dataclass, field, replace
from itertools import groupby

from llamaserve.core.events import ArgumentsDelta, CallStarted, Delta, Notice, ReasoningDelta, TextDelta
from llamaserve.core.requests import ToolCall

# A stream can't take a call back, so it is announced only once it is whole or has this many characters of arguments.
_ANNOUNCE_AFTER = 32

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
    sent: int = 0  # how many of the pieces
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
        self._is_past_call_limit = False
        self._deltas: list[Delta] = []
        self._held_whitespace: list[str] = []  # dropped if a call or the end of the reasoning comes next
        self._call = _OpenCall()

    def drain(self) -> list[Delta]:
        """Returns the deltas since the last call, with neighbours of one kind merged."""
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
        text = self._hold_trailing_whitespace(text)
        if text:
            self._deltas.append(ReasoningDelta(self._choice, text))

    def end_reasoning(self) -> None:
        self._held_whitespace.clear()

    def text(self, text: str) -> None:
        if self._is_past_call_limit:
            return
        if self._expects_calls:
            text = self._hold_trailing_whitespace(text)
        if text:
            self._deltas.append(TextDelta(self._choice, text))

    def end_text(self) -> None:
        """Sends the whitespace that was held back, since no call follows it."""
        if self._held_whitespace and not self._is_past_call_limit:
            self._deltas.append(TextDelta(self._choice, "".join(self._held_whitespace)))
            self._held_whitespace.clear()

    def begin_call(self) -> None:
        """Notes that a call begins. If it is one too many, the rest of the reply is dropped."""
        if len(self.calls) == self._most_calls:
            self._is_past_call_limit = True
            self.notices.add(_SURPLUS)

    def name(self, name: str) -> None:
        """Sets the name of the call that is being read."""
        self._call.name = name
        self.arguments("")

    def arguments(self, text: str) -> None:
        """Adds a piece of JSON to the arguments of the call that is being read."""
        self._call.pieces.append(text)
        self._call.length += len(text)
        if self._call.length >= _ANNOUNCE_AFTER:
            self._flush_call()

    def end_call(self) -> bool:
        """Sends the call as it stands. Returns False if it has no name yet."""
        self._flush_call()
        call, self._call = self._call, _OpenCall()
        if call.announced:
            self.calls[-1] = replace(self.calls[-1], arguments="".join(call.pieces))
        return bool(call.name)

    def reject_call(self, text: str, *, warn: bool) -> None:
        """Gives up the call that is being read, and sends its source `text` as part of the answer."""
        self.has_broken_call |= self._call.announced
        if (warn or self._call.announced) and not self._is_past_call_limit:
            self.notices.add(_MALFORMED)
        self._call = _OpenCall()
        self.text(text)

    def _flush_call(self) -> None:
        """Announces the call if that is still to do, and sends its new arguments. It does nothing before the name."""
        call = self._call
        if not call.name:
            return
        if not call.announced:
            self._held_whitespace.clear()
            self.begin_call()
            if self._is_past_call_limit:
                return
            self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", call.name, ""))
            self._deltas.append(CallStarted(self._choice, len(self.calls) - 1, self.calls[-1].id, call.name))
            call.announced = True
        text = "".join(call.pieces[call.sent :])
        if text:
            self._deltas.append(ArgumentsDelta(self._choice, len(self.calls) - 1, text))
        call.sent = len(call.pieces)

    def _hold_trailing_whitespace(self, text: str) -> str:
        """Returns the text that can be sent now, and holds back the whitespace at its end."""
        body = text.rstrip()
        ready = "".join([*self._held_whitespace, body]) if body else ""
        if body:
            self._held_whitespace.clear()
        if len(body) < len(text):
            self._held_whitespace.append(text[len(body) :])
        return ready
