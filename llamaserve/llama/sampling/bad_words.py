"""Texts that a reply may not hold, in whatever tokens."""

from collections.abc import Iterable


class BadWords:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = [word.encode() for word in words]
        self._longest = max(map(len, self._words))
        self._tail = b""

    def completed_by(self, piece: bytes) -> bool:
        text = self._tail + piece
        return any(text.find(word, max(0, len(self._tail) - len(word) + 1)) >= 0 for word in self._words)

    def add(self, piece: bytes) -> None:
        self._tail = (self._tail + piece)[-self._longest :]
