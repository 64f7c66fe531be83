"""Closing tags that a model leaves in its answer. One that the answer quotes, or has opened, is its text."""

from collections.abc import Mapping, Set

_QUOTING = "`'\"(\\"


class StrayClosers:
    def __init__(self, openers: Mapping[str, Set[str]]) -> None:
        """`openers` has the tags that open each closer."""
        self._openers = openers
        self.markers = set(openers).union(*openers.values())
        self._written: set[str] = set()
        self._last = "\n"

    def note(self, text: str) -> None:
        """Takes the answer's text, with each of the markers as a piece of its own."""
        self._written |= {text} & self.markers
        self._last = text[-1:] or self._last

    def is_stray(self, marker: str) -> bool:
        return marker in self._openers and self._last not in _QUOTING and not self._openers[marker] & self._written
