"""Holds a reply to its grammar. The model's own token is checked first, and a mask is computed only if that fails."""

from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.events import Notice

if TYPE_CHECKING:  # a worker imports llguidance only for its first grammar
    from llguidance import LLMatcher, LLTokenizer

NOT_TEXT = b"\xff"  # llguidance's prefix for the piece of a token that no text matches
_CLOSING_BONUS = 1.0  # added to a logit; chosen by hand


@dataclass(frozen=True, eq=False)
class GrammarTokenizer:
    """A vocabulary as grammars see it. Unlike llguidance's own, it has the markers that the parser reads as text."""

    llguidance: "LLTokenizer"
    pieces: list[bytes]
    byte_tokens: dict[int, int]
    blanks: np.ndarray  # tokens of whitespace alone
    closers: np.ndarray  # tokens that begin by closing something

    def consume(self, matcher: "LLMatcher", text: bytes) -> int:
        """Advances the matcher by as many bytes of the text as it allows, and returns how many."""
        return matcher.try_consume_tokens(self.tokenize_bytes(text))

    def tokenize_bytes(self, text: bytes) -> list[int]:
        """Returns a token for each byte, up to one that the vocabulary lacks."""
        return [self.byte_tokens[byte] for byte in takewhile(self.byte_tokens.__contains__, text)]

    def favour_closing(self, logits: np.ndarray) -> None:
        """Bans whitespace if anything else is left, and favours closers. A corrected model tends to pad its call."""
        blanks = logits[self.blanks]
        logits[self.blanks] = -np.inf
        if logits.max() == -np.inf:
            logits[self.blanks] = blanks
        logits[self.closers] += _CLOSING_BONUS


class Mask:
    """Allows every token. The scheduler's `Sampler` documents the members that are passed on to it."""

    is_complete = False
    in_call = False
    notices: tuple[Notice, ...] = ()

    def forced_token(self) -> int | None:
        return None

    def forced_text(self) -> str:
        return ""

    def count_allowed(self, tokens: list[int]) -> int:
        return len(tokens)

    def try_accept(self, token: int) -> bool:
        """Moves past the token and returns True, if it is allowed."""
        return True

    def apply(self, logits: np.ndarray) -> None:
        """Bans what may not come next. It is called only after `try_accept` has refused a token."""

    def reasoning_started(self) -> None:
        pass

    def reasoning_ended(self, answer_so_far: str) -> None:
        pass


@dataclass(frozen=True)
class Branch:
    """One grammar that the reply still fits: that of its tool calls, or that of an answer."""

    matcher: "LLMatcher"
    is_calls: bool


class GrammarMask(Mask):
    """Holds the whole reply to at least one of its branches. Their grammars include the block of reasoning."""

    def __init__(
        self, branches: list[Branch], tokenizer: GrammarTokenizer, prefers_last: bool, empty_reasoning: list[int]
    ) -> None:
        """`empty_reasoning` takes a matcher past the reasoning, where the model is free to leave that out."""
        self._branches = branches
        self._tokenizer = tokenizer
        self._prefers_last = prefers_last  # when the model's own token fits no branch
        self._empty_reasoning = empty_reasoning
        self._forced: deque[int] = deque()
        self.in_call = all(branch.is_calls for branch in branches)

    def forced_token(self) -> int | None:
        if not self._forced and self._may_force:
            self._forced.extend(self._branches[0].matcher.compute_ff_tokens())
        return self._forced[0] if self._forced else None

    def forced_text(self) -> str:
        return self._branches[0].matcher.compute_ff_bytes().decode(errors="ignore") if self._may_force else ""

    def count_allowed(self, tokens: list[int]) -> int:
        return max(branch.matcher.validate_tokens(tokens) for branch in self._branches)

    def try_accept(self, token: int) -> bool:
        fitting = [branch for branch in self._branches if branch.matcher.try_consume_tokens([token])]
        self._raise_if_failed()
        if not fitting:
            if self._empty_reasoning and not self._tokenizer.pieces[token].isspace():
                for branch in self._branches:  # the model did not mean to reason, so a mask must not lead it there
                    branch.matcher.try_consume_tokens(self._empty_reasoning)
                self._empty_reasoning = []
            return False
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        self._branches, self._empty_reasoning = fitting, []
        self.is_complete = all(branch.matcher.is_stopped() for branch in fitting)
        self.in_call = all(branch.is_calls for branch in fitting)
        return True

    def apply(self, logits: np.ndarray) -> None:
        branches = self._branches[-1:] if self._prefers_last else self._branches
        allowed = np.logical_or.reduce([allowed_tokens(branch.matcher, len(logits)) for branch in branches])
        self._raise_if_failed()
        logits[~allowed] = -np.inf
        if any(branch.is_calls for branch in branches):
            self._tokenizer.favour_closing(logits)

    @property
    def _may_force(self) -> bool:
        """Whether only an answer's branch is left. Merely asking makes llguidance force its own split into tokens."""
        return len(self._branches) == 1 and not self._branches[0].is_calls

    def _raise_if_failed(self) -> None:
        # A matcher that has failed allows the end token, which would pass for a finished reply.
        for branch in self._branches:
            if branch.matcher.is_error():
                raise matcher_error("The reply could not be held to the schema or grammar", branch.matcher)


def allowed_tokens(matcher: "LLMatcher", n_vocab: int) -> np.ndarray:
    """Returns, for each token, whether the matcher allows it next."""
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8, n_vocab).astype(bool)


def matcher_error(what: str, matcher: "LLMatcher") -> InvalidRequest:
    return InvalidRequest(f"{what}: {matcher.get_error().strip()[:500]}")
