"""Renders a model's Markdown as HTML that runs nothing, loads nothing, and hides none of the text."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from markdown_it import MarkdownIt
from markdown_it.token import Token

from llamaserve.page.markdown.budget import Budget, TooComplex, budget_plugin
from llamaserve.page.markdown.code import code_plugin
from llamaserve.page.markdown.links import links_plugin
from llamaserve.page.markdown.literals import literals_plugin
from llamaserve.page.markdown.maths import maths_plugin
from llamaserve.page.markdown.tables import tables_plugin


@dataclass(frozen=True)
class RenderedMarkdown:
    settled: str  # HTML of the blocks that more text can't change
    open: str  # HTML of the blocks after them
    open_text: str  # their source, which is all that needs rendering again when the text grows


def render(text: str) -> RenderedMarkdown:
    """Renders a reply that may still grow, split where more text can no longer change the HTML.

    A text that would take too much time or memory becomes one block of plain text.
    """
    parser = _new_parser(Budget())
    try:
        tokens = parser.parse(text)
    except TooComplex:
        return RenderedMarkdown("", f'<p class="plain">{escape(text)}</p>', text)
    lines = io.StringIO(text, newline="").readlines()
    first_token, first_line = _first_open_block(tokens, lines)
    return RenderedMarkdown(
        settled=parser.renderer.render(tokens[:first_token], parser.options, {}),
        open=parser.renderer.render(tokens[first_token:], parser.options, {}),
        open_text="".join(lines[first_line:]),
    )


def _new_parser(budget: Budget) -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False, "breaks": True})
    parser.use(literals_plugin).use(links_plugin)
    for plugin in (code_plugin, tables_plugin, maths_plugin, budget_plugin):
        parser.use(plugin, budget)
    return parser


def _first_open_block(tokens: Sequence[Token], lines: Sequence[str]) -> tuple[int, int]:
    """Returns the token and the line from which more text may still change the HTML.

    That is the last block whose first line is whole, since a part of a line may yet join the block before it.
    """
    for index, token in reversed(list(enumerate(tokens))):
        if token.level == 0 and token.map and lines[token.map[0]].endswith("\n"):
            return index, token.map[0]
    return 0, 0
