"""Bounds the time and memory of one rendering, since a few kilobytes of Markdown can ask for any amount of both."""

import time

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_MOST_STEPS = 50_000  # each makes a few tokens at most. This project's docs take one for every 13 characters.
_MOST_DEPTH = 40  # markdown-it silently skips what is nested 100 deep
_PARSING_SECONDS = 2.0  # of CPU time, as is the next; both chosen by hand
_DECORATING_SECONDS = 1.0


class TooComplex(Exception):
    """The text is to be shown as it is."""


class Budget:
    def __init__(self) -> None:
        self._steps = 0
        self._parsed_by = time.thread_time() + _PARSING_SECONDS
        self._decorated_by: float | None = None

    def spend(self, steps: int = 1) -> None:
        """Counts steps of the parser, and raises TooComplex when there have been too many or they took too long."""
        self._steps += steps
        if self._steps > _MOST_STEPS or time.thread_time() > self._parsed_by:
            raise TooComplex

    def may_decorate(self) -> bool:
        """Whether there is still time to colour code and convert formulas. The first call starts that time."""
        now = time.thread_time()
        if self._decorated_by is None:
            self._decorated_by = now + _DECORATING_SECONDS
        return now < self._decorated_by


def budget_plugin(parser: MarkdownIt, budget: Budget) -> None:
    """Adds a rule that is tried first at every place, and matches nothing. It must be the last plugin."""

    def count(state: StateBlock | StateInline, *_: object) -> bool:
        if state.level > _MOST_DEPTH:
            raise TooComplex
        budget.spend()
        return False

    blocks, spans = parser.block.ruler, parser.inline.ruler
    blocks.before(blocks.get_all_rules()[0], "budget", count, {"alt": ["paragraph", "blockquote", "list"]})
    spans.before(spans.get_all_rules()[0], "budget", count)
