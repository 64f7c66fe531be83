"""N-gram lookup: drafts the tokens that followed the reply's last few before, in the prompt, prediction or reply.

The constants were chosen by hand. Each reply corrects the priors as it goes; see `AcceptanceRate`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Protocol
from weakref import WeakKeyDictionary

from llamaserve.scheduler.backend import Span
from llamaserve.scheduler.sequence import Draft, Sequence

_MAX_DRAFT = 31
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_PRIORS = (0.15, 0.5, 0.82, 0.92, 0.975)  # that a match of 1, 2-3, 4-7, 8-15 or more tokens goes on for one more
_WINDOW = 48  # short, since a reply may turn from copying to composing
_MIN_PROB = 0.1  # below which a token is not drafted
_MIN_COPY = 8  # matched tokens, from which the reply counts as copying


class Drafter(Protocol):
    """Proposes replies' next tokens, which a step verifies beside the token that it has to decode anyway."""

    def has_draft(self, sequence: Sequence) -> bool:
        """Returns whether `propose` might have anything. It must be cheap, since it is called before every step."""

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        """Returns one draft for each sequence, of at most `limit` tokens."""

    def observe_step(self, spans: list[Span]) -> None:
        """Is called after each of the model's steps, while its outputs can still be read."""


@dataclass
class AcceptanceRate:
    """The probability that a draft token is accepted, given that those before it were.

    Each token moves it by (1 or 0 - value) / weight. So it is a mean that starts from a prior worth 8 tokens, and
    becomes an exponential moving average once the weight has reached `window`.
    """

    value: float
    window: int
    weight: int = 8

    def record(self, is_accepted: bool) -> None:
        self.weight = min(self.weight + 1, self.window)
        self.value += (float(is_accepted) - self.value) / self.weight


class LookupDrafter:
    """The `Drafter` that keeps one `Lookup` for each sequence."""

    def __init__(self, always: bool = False) -> None:
        self._always = always
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def has_draft(self, sequence: Sequence) -> bool:
        return self._updated_lookup(sequence).has_draft

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        drafts = [self._updated_lookup(sequence).propose(limit) for sequence in sequences]
        return [replace(draft, is_required=True) for draft in drafts] if self._always else drafts

    def observe_step(self, spans: list[Span]) -> None:
        """Does nothing, since a lookup needs only the tokens."""

    def _updated_lookup(self, sequence: Sequence) -> "Lookup":
        lookup = self._lookups.get(sequence)
        if lookup is None:
            lookup = self._lookups[sequence] = Lookup(sequence.prompt.text_ids, sequence.prediction)
        for token in sequence.reply_ids(lookup.n_added):
            lookup.add(token)
        return lookup


class Lookup:
    """Tracks the best match for the end of one reply, and how often such matches have gone on correctly."""

    def __init__(self, prompt: Iterable[int], prediction: Iterable[int]) -> None:
        self.n_added = 0
        self._history = _searchable(prompt)
        # The prompt's tail leads into the prediction, so that it matches from the first token.
        self._prediction = self._history[-_MATCH_LENGTHS[-1] :] + _searchable(prediction) if prediction else ""
        self._rates = [AcceptanceRate(prior, _WINDOW) for prior in _PRIORS]
        self._match_length = self._match_end = 0
        self._in_prediction = False  # whether the match is there, or in the history
        self._last_copy_end: dict[bool, int] = {}  # by `_in_prediction`
        self._find_match()

    def add(self, token: int) -> None:
        """Appends the reply's next token. It scores the match whether or not that was drafted, so learning is free."""
        expected = self._continuation(1)
        self._history += chr(token)
        self.n_added += 1
        if expected:
            self._rate(self._match_length).record(expected == chr(token))
        if expected == chr(token):
            self._match_length += 1
            self._match_end += 1
        else:
            self._find_match()

    @property
    def has_draft(self) -> bool:
        return self._match_length > 0 and self._rate(self._match_length).value >= _MIN_PROB

    def propose(self, limit: int) -> Draft:
        """Returns what follows the match. A token's probability is the product of the rates up to it."""
        draft, prob = Draft([], []), 1.0
        for length, character in enumerate(self._continuation(min(limit, _MAX_DRAFT)), start=self._match_length):
            prob *= self._rate(length).value
            if prob < _MIN_PROB:
                break
            draft.tokens.append(ord(character))
            draft.probs.append(prob)
        return draft

    def _rate(self, match_length: int) -> AcceptanceRate:
        return self._rates[min(match_length.bit_length(), len(_PRIORS)) - 1]

    def _continuation(self, count: int) -> str:
        if not self._match_length:
            return ""
        if self._in_prediction:
            return self._prediction[self._match_end : self._match_end + count]
        # A match that runs into the end of the history is a cycle, so it goes round again.
        return (self._history[self._match_end : self._match_end + count] * count)[:count]

    def _find_match(self) -> None:
        """Finds the longest suffix of the history that occurs in the prediction, or else earlier in the history."""
        if self._match_length >= _MIN_COPY:
            self._last_copy_end[self._in_prediction] = self._match_end
        self._match_length = 0
        for length in _MATCH_LENGTHS:
            suffix = self._history[-length:]
            predicted = _find(suffix, self._prediction, self._last_copy_end.get(True, 0))
            start = predicted if predicted >= 0 else _find(suffix, self._history, self._last_copy_end.get(False))
            if start < 0:
                return
            self._match_length, self._match_end = len(suffix), start + len(suffix)
            self._in_prediction = predicted >= 0


def _searchable(tokens: Iterable[int]) -> str:
    """Returns one character for each token, so that str's fast substring search finds runs of tokens."""
    return "".join(map(chr, tokens))


def _find(suffix: str, source: str, last_copy_end: int | None) -> int:
    """Returns the first match after an interrupted copy, which most likely goes on, or else the latest match, or -1."""
    start = -1 if last_copy_end is None else source.find(suffix, max(0, last_copy_end - len(suffix)), -1)
    return start if start >= 0 else source.rfind(suffix, 0, -1)
