"""Closing tags that a model leaves in its answer. One that the answer quotes, or has opened, is its text."""

from collections.abc import Mapping, Set

_QUOTING = "`'\"(\\"


class StrayClosers:
    """Tells a closing tag that the model left by mistake from one that its answer has opened or quotes."""

    def __init__(self, openers: Mapping[str, Set[str]]) -> None:
        """`openers` maps each closing tag to the tags that open it."""
        self._openers = openers
        self.markers = set(openers).union(*openers.values())
        self._written: set[str] = set()
        self._last = "\n"

    def note(self, text: str) -> None:
        """Records a piece of the answer. Each of `markers` must come as a piece of its own."""
        self._written |= {text} & self.markers
        self._last = text[-1:] or self._last

    def is_stray(self, marker: str) -> bool:
        return marker in self._openers and self._last not in _QUOTING and not self._openers[marker] & self._written
