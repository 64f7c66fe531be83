"""Guesses at replies' next tokens, which a step checks beside the token that it has to read anyway."""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

from llamaserve.scheduler.sequence import Draft, Sequence

MAX_DRAFT = 31
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)
# The chance that a match goes on for one more token, before this reply has shown its own:
# for matches of 1, 2-3, 4-7, 8-15 and more tokens.
_FIRST_ODDS = (0.15, 0.5, 0.82, 0.92, 0.975)
_FIRST_WEIGHT = 8
_MEMORY = 48  # guesses; a reply may turn from copying to composing
_HOPELESS = 0.1
_COPYING = 8  # tokens matched


class Drafter(Protocol):
    def has_guess(self, sequence: Sequence) -> bool:
        """Cheap, since it is asked before every step."""

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        """One draft a sequence, of at most `limit` tokens."""


class LookupDrafter:
    """Guesses from what followed the same tokens before, in the prompt, the prediction or the reply."""

    def __init__(self, always: bool = False) -> None:
        self._always = always
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def has_guess(self, sequence: Sequence) -> bool:
        return self._lookup(sequence).has_guess

    def propose(self, sequences: list[Sequence], limit: int) -> list[Draft]:
        drafts = (self._lookup(sequence).propose(limit) for sequence in sequences)
        return [Draft(draft.tokens, draft.chances, self._always) for draft in drafts]

    def _lookup(self, sequence: Sequence) -> "Lookup":
        """Brought up to date with the reply."""
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = Lookup(sequence.prompt.text_ids, sequence.prediction)
        for token in sequence.reply_ids(lookup.added):
            lookup.add(token)
        return lookup


class Lookup:
    """The best match for the end of one reply, and how far such matches have proved right."""

    def __init__(self, prompt: Iterable[int], prediction: Iterable[int]) -> None:
        self._history = _searchable(prompt)
        # The prompt's tail leads into the prediction, so that it matches from the first token.
        self._prediction = self._history[-_MATCH_LENGTHS[-1] :] + _searchable(prediction) if prediction else ""
        self.added = 0
        self._odds = list(_FIRST_ODDS)
        self._guesses = [_FIRST_WEIGHT] * len(_FIRST_ODDS)
        self._matched, self._position, self._in_prediction = 0, 0, False
        self._left_off: dict[bool, int] = {}  # where the last copy ended, by whether it was from the prediction
        self._find_match()

    def add(self, token: int) -> None:
        """Scores the standing guess whether or not it was drafted, so learning costs no steps."""
        guess = self._continuation(1)
        self._history += chr(token)
        self.added += 1
        if guess:
            level = _level(self._matched)
            self._guesses[level] = min(self._guesses[level] + 1, _MEMORY)
            self._odds[level] += ((guess == chr(token)) - self._odds[level]) / self._guesses[level]
        if guess == chr(token):
            self._matched += 1
            self._position += 1
        else:
            self._find_match()

    @property
    def has_guess(self) -> bool:
        return self._matched > 0 and self._odds[_level(self._matched)] >= _HOPELESS

    def propose(self, limit: int) -> Draft:
        draft, chance = Draft([], []), 1.0
        for matched, character in enumerate(self._continuation(min(limit, MAX_DRAFT)), start=self._matched):
            chance *= self._odds[_level(matched)]
            if chance < _HOPELESS:
                break
            draft.tokens.append(ord(character))
            draft.chances.append(chance)
        return draft

    def _continuation(self, count: int) -> str:
        if not self._matched:
            return ""
        if self._in_prediction:
            return self._prediction[self._position : self._position + count]
        # A match that runs into the end of the history is a cycle, so it goes round again.
        return (self._history[self._position : self._position + count] * count)[:count]

    def _find_match(self) -> None:
        if self._matched >= _COPYING:
            self._left_off[self._in_prediction] = self._position
        self._matched = 0
        for length in _MATCH_LENGTHS:
            suffix = self._history[-length:]
            predicted = _find(suffix, self._prediction, self._left_off.get(True, 0))
            start = predicted if predicted >= 0 else _find(suffix, self._history, self._left_off.get(False))
            if start < 0:
                return
            self._matched, self._position, self._in_prediction = len(suffix), start + len(suffix), predicted >= 0


def _searchable(tokens: Iterable[int]) -> str:
    """One character a token, so that str's fast substring search finds runs of tokens."""
    return "".join(map(chr, tokens))


def _find(suffix: str, source: str, left_off: int | None) -> int:
    """A copy that was interrupted most likely goes on nearby. Otherwise the latest match is the best."""
    start = -1 if left_off is None else source.find(suffix, max(0, left_off - len(suffix)), -1)
    return start if start >= 0 else source.rfind(suffix, 0, -1)


def _level(matched: int) -> int:
    return min(matched.bit_length(), len(_FIRST_ODDS)) - 1
