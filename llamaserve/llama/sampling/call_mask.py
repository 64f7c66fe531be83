"""Leaves a reply free, and holds each tool call in it to the grammar from the moment that it begins."""

import re
from dataclasses import dataclass, replace

import llguidance
import numpy as np

from llamaserve.core.jobs import ThinkingBlock, Triggers
from llamaserve.llama.sampling.grammars import NOT_TEXT, Alphabet
from llamaserve.llama.sampling.masks import Mask, allowed_by, steer

_REACH = 400  # bytes; no trigger is longer
_MARK = b"\xfe"  # stands before the token that closes the reasoning. No text holds it.


@dataclass(frozen=True)
class _Place:
    text: bytes = b""  # since the last call
    calls: int = 0
    matcher: llguidance.LLMatcher | None = None  # inside a call


class CallMask(Mask):
    def __init__(
        self, start: llguidance.LLMatcher, alphabet: Alphabet, triggers: Triggers, thinking: ThinkingBlock | None
    ) -> None:
        self._start = start
        self._alphabet = alphabet
        self._first, self._later = re.compile(triggers.first.encode()), re.compile(triggers.later.encode())
        self._most = triggers.most
        self._thinking = thinking
        self._place = _Place()
        self._refused = start  # the matcher at the last token that broke a call

    def take(self, token: int) -> bool:
        place: _Place | None = self._place
        if (matcher := self._place.matcher) and matcher.try_consume_tokens([token]):
            place = _Place(b"", self._place.calls) if matcher.is_stopped() else place
        elif matcher and matcher.is_error():  # the parser still reads the call, and says if it does not fit
            place = _Place(b"", self._place.calls)
        else:
            place = self._after(self._place, self._text_of(token, is_in_call=bool(matcher)))
        if place:
            self._place, self.in_call = place, bool(place.matcher)
        return bool(place)

    def apply(self, logits: np.ndarray) -> None:
        allowed = allowed_by(self._refused, len(logits))
        if self._refused.is_error():
            self._place, self._first = _Place(b"", self._place.calls), re.compile(b"(?!)")
            self._later = self._first
            return
        logits[~allowed] = -np.inf
        steer(logits, self._alphabet)

    def _text_of(self, token: int, is_in_call: bool) -> bytes:
        piece = self._alphabet.pieces[token]
        if is_in_call:
            return piece
        if self._thinking and token == self._thinking.token:
            return _MARK + piece.removeprefix(NOT_TEXT)
        return b"" if piece.startswith(NOT_TEXT) else piece

    def _after(self, place: _Place, piece: bytes) -> _Place | None:
        """One token may end a call, begin one, or both. None if it breaks one."""
        if place.matcher:
            self._refused = place.matcher
            return self._read(place, place.matcher.deep_copy(), piece)
        text = place.text + piece
        answer = text if place.calls else self._answer_in(text)
        trigger = self._later if place.calls else self._first
        if not (found := trigger.search(answer, max(0, len(answer) - len(piece) - _REACH))):
            return replace(place, text=text)
        if place.calls == self._most:
            self.complete = True
            return place
        call, matcher = answer[found.end() :], self._start.deep_copy()
        written, new = call[: max(0, len(call) - len(piece))], call[-len(piece) :]
        if self._alphabet.read(matcher, written) < len(written):  # spaced in a way that the grammar does not know
            return _Place(piece, place.calls + 1)
        self._refused = matcher.deep_copy()
        after = self._read(_Place(b"", place.calls + 1), matcher, new)
        if after is None:
            self._place = _Place(b"", place.calls + 1, self._refused)  # the call has begun, whatever comes next
        return after

    def _read(self, place: _Place, matcher: llguidance.LLMatcher, text: bytes) -> _Place | None:
        count = self._alphabet.read(matcher, text)
        if matcher.is_stopped():
            refused, before = self._refused, self._place
            after = self._after(_Place(b"", place.calls), text[count:])
            self._refused, self._place = refused, before
            return after
        return _Place(b"", place.calls, matcher) if text and count == len(text) else None

    def _answer_in(self, text: bytes) -> bytes:
        """What follows the reasoning."""
        thinking = self._thinking
        if not thinking or not (thinking.starts_inside or text.lstrip().startswith(thinking.opener.encode())):
            return text
        return text.partition(_MARK * (thinking.token is not None) + thinking.closer.encode())[2]
