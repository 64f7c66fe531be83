"""Holds a reply to its grammar. The model's own token is checked first, and a mask is made only if that fails."""

from collections import deque
from dataclasses import dataclass

import llguidance
import numpy as np

from llamaserve.core.events import Notice
from llamaserve.llama.sampling.grammars import Alphabet, refusal

_TOWARDS_CLOSING = 1.0  # a logit


class Mask:
    """Allows everything."""

    complete = False  # the grammar allows nothing more
    in_call = False
    notices: tuple[Notice, ...] = ()

    def forced(self) -> int | None:
        return None

    def forced_text(self) -> str:
        return ""

    def allows(self, tokens: list[int]) -> int:
        return len(tokens)

    def take(self, token: int) -> bool:
        """Goes past the token, if it is allowed."""
        return True

    def apply(self, logits: np.ndarray) -> None:
        """Bans what may not come next. It follows a `take` that failed."""


@dataclass(frozen=True)
class Course:
    """One grammar that a reply has followed so far."""

    matcher: llguidance.LLMatcher
    is_calls: bool


class GrammarMask(Mask):
    """The whole reply follows one of the courses."""

    def __init__(self, courses: list[Course], alphabet: Alphabet, prefers_last: bool, no_thought: list[int]) -> None:
        """`no_thought` takes a matcher past the reasoning, where the model is free to leave that out."""
        self._no_thought = no_thought
        self._courses = courses
        self._alphabet = alphabet
        self._prefers_last = prefers_last
        self._forced: deque[int] = deque()
        self.in_call = all(course.is_calls for course in courses)

    def forced(self) -> int | None:
        if not self._forced and (matcher := self._forcing()):
            self._forced.extend(matcher.compute_ff_tokens())
        return self._forced[0] if self._forced else None

    def forced_text(self) -> str:
        return matcher.compute_ff_bytes().decode(errors="ignore") if (matcher := self._forcing()) else ""

    def allows(self, tokens: list[int]) -> int:
        return max(course.matcher.validate_tokens(tokens) for course in self._courses)

    def take(self, token: int) -> bool:
        following = [course for course in self._courses if course.matcher.try_consume_tokens([token])]
        self._check()
        if not following and self._no_thought and not self._alphabet.pieces[token].isspace():
            for course in self._courses:  # the model did not mean to think, so a mask must not lead it there
                course.matcher.try_consume_tokens(self._no_thought)
            self._no_thought = []
        if following:
            self._no_thought = []
            if self._forced and self._forced.popleft() != token:
                self._forced.clear()
            self._courses = following
            self.complete = all(course.matcher.is_stopped() for course in following)
            self.in_call = all(course.is_calls for course in following)
        return bool(following)

    def apply(self, logits: np.ndarray) -> None:
        courses = self._courses[-1:] if self._prefers_last else self._courses
        allowed = np.logical_or.reduce([allowed_by(course.matcher, len(logits)) for course in courses])
        self._check()
        logits[~allowed] = -np.inf
        if any(course.is_calls for course in courses):
            steer(logits, self._alphabet)

    def _forcing(self) -> llguidance.LLMatcher | None:
        # Merely asking makes llguidance force its own split.
        first, *others = self._courses
        return None if others or first.is_calls else first.matcher

    def _check(self) -> None:
        # A matcher that has failed allows the end token, which would pass for a finished reply.
        for course in self._courses:
            if course.matcher.is_error():
                raise refusal("The reply could not be held to the schema or grammar", course.matcher)


def allowed_by(matcher: llguidance.LLMatcher, size: int) -> np.ndarray:
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8, size).astype(bool)


def steer(logits: np.ndarray, alphabet: Alphabet) -> None:
    """A model that is corrected in a call stalls with whitespace or pads the call, so it is led towards the end."""
    blanks = logits[alphabet.blanks]
    logits[alphabet.blanks] = -np.inf
    if logits.max() == -np.inf:
        logits[alphabet.blanks] = blanks
    logits[alphabet.closers] += _TOWARDS_CLOSING
