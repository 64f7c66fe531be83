"""A lazy grammar: leaves a reply free, and holds each tool call in it to the grammar from the moment that it begins."""

import re
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLMatcher

from llamaserve.core.jobs import Triggers
from llamaserve.llama.sampling.masks import NOT_TEXT, GrammarTokenizer, Mask, allowed_tokens

_MAX_TRIGGER_BYTES = 400


@dataclass(frozen=True)
class _State:
    n_calls: int = 0  # that have begun
    text: bytes = b""  # of the answer, since the last call
    matcher: LLMatcher | None = None  # set inside a call


class CallMask(Mask):
    def __init__(
        self, call_grammar: LLMatcher, tokenizer: GrammarTokenizer, triggers: Triggers, closer_token: int | None
    ) -> None:
        self._call_grammar = call_grammar  # each call gets a copy
        self._tokenizer = tokenizer
        self._first_trigger = re.compile(triggers.first.encode())
        self._later_trigger = re.compile(triggers.later.encode())
        self._max_calls = triggers.most
        self._closer_token = closer_token  # of the reasoning. In an answer it is text, though no grammar matches it.
        self._is_active = True  # it is not during the reasoning, nor after llguidance has failed
        self._state = _State()
        self._refusing = call_grammar  # the matcher as it stood before the last token that it refused

    def reasoning_started(self) -> None:
        self._is_active = self.in_call = False

    def reasoning_ended(self, answer_so_far: str) -> None:
        self._is_active = True
        self._state = _State(text=answer_so_far.encode(errors="ignore"))

    def try_accept(self, token: int) -> bool:
        if not self._is_active:
            return True
        state = self._state_after_token(token)
        if state:
            self._state, self.in_call = state, bool(state.matcher)
        return bool(state)

    def apply(self, logits: np.ndarray) -> None:
        allowed = allowed_tokens(self._refusing, len(logits))
        if self._refusing.is_error():  # the parser still reads the calls, and says if they do not fit
            self._is_active = self.in_call = False
            return
        logits[~allowed] = -np.inf
        self._tokenizer.favour_closing(logits)

    def _state_after_token(self, token: int) -> _State | None:
        """Returns the next state, or None if the token breaks a call. One token may end a call, begin one, or both."""
        state, piece = self._state, self._tokenizer.pieces[token]
        if not state.matcher:
            is_text = token == self._closer_token or not piece.startswith(NOT_TEXT)
            return self._state_after_free_text(state, piece.removeprefix(NOT_TEXT) if is_text else b"")
        if state.matcher.try_consume_tokens([token]):
            return _State(state.n_calls) if state.matcher.is_stopped() else state
        if state.matcher.is_error():  # the rest of this call is left to the parser
            return _State(state.n_calls)
        self._refusing = state.matcher
        return self._state_after_call_text(state.n_calls, state.matcher.deep_copy(), piece)  # it may end within this

    def _state_after_free_text(self, state: _State, piece: bytes) -> _State | None:
        """Looks for a trigger, and on a match gives a new matcher what the call has so far."""
        text = state.text + piece
        trigger = self._later_trigger if state.n_calls else self._first_trigger
        found = trigger.search(text, max(0, len(state.text) - _MAX_TRIGGER_BYTES))
        if not found:
            return replace(state, text=text)
        if state.n_calls == self._max_calls:
            self.is_complete = True
            return state
        call, n_calls, matcher = text[found.end() :], state.n_calls + 1, self._call_grammar.deep_copy()
        written, new = call[: max(0, len(call) - len(piece))], call[-len(piece) :]
        if self._tokenizer.consume(matcher, written) < len(written):  # spaced in a way that the grammar does not know
            return _State(n_calls, piece)
        self._refusing = matcher.deep_copy()
        after = self._state_after_call_text(n_calls, matcher, new)
        if after is None:
            self._state = _State(n_calls, matcher=self._refusing)  # the call has begun, whatever comes next
        return after

    def _state_after_call_text(self, n_calls: int, matcher: LLMatcher, text: bytes) -> _State | None:
        """Gives the matcher the text by bytes. If the call ends within it, the rest is free text."""
        count = self._tokenizer.consume(matcher, text)
        if not matcher.is_stopped():
            return _State(n_calls, matcher=matcher) if text and count == len(text) else None
        refusing, state = self._refusing, self._state  # if the rest breaks a second call, the first has not ended
        after = self._state_after_free_text(_State(n_calls), text[count:])
        self._refusing, self._state = refusing, state
        return after
