"""Renders a model's Markdown as HTML that runs nothing and loads nothing."""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, newline
from markdown_it.token import Token
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from llamaserve.page.maths import maths_plugin

_LANGUAGES = frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)
_LINK_SCHEMES = ("http://", "https://", "mailto:")
# Some lexers take quadratic time, so code past any of these bounds is left uncoloured.
_MOST_CODE = 50_000
_LONGEST_LINE = 1_000
_COLOURING_SECONDS = 1.0


@dataclass(frozen=True)
class RenderedMarkdown:
    settled: str  # HTML of the blocks that more text can't change
    open: str  # HTML of the blocks after them
    open_text: str  # their source, which is all that needs rendering again when the text grows


def render(text: str) -> RenderedMarkdown:
    """Renders a reply that may still grow, split where more text can no longer change the HTML."""
    highlight = partial(_highlight, time.thread_time() + _COLOURING_SECONDS)
    parser = _Parser("js-default", {"html": False, "breaks": True, "highlight": highlight}).disable("image")
    parser.use(maths_plugin).inline.ruler.at("newline", _newline)
    tokens = parser.parse(text)
    _set_attributes(tokens)
    lines = io.StringIO(text, newline="").readlines()
    first_token, first_line = _first_open_block(tokens, lines)
    return RenderedMarkdown(
        settled=parser.renderer.render(tokens[:first_token], parser.options, {}),
        open=parser.renderer.render(tokens[first_token:], parser.options, {}),
        open_text="".join(lines[first_line:]),
    )


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_LINK_SCHEMES)


def _newline(state: StateInline, silent: bool) -> bool:
    """Keeps the blanks that start a line, since a paragraph may be code that nobody fenced."""
    start = state.pos
    if not newline(state, silent):
        return False
    indent = state.src[start + 1 : state.pos].expandtabs(4)
    if not silent and len(indent) > 1:
        state.push("html_inline", "", 0).content = f'<span class="indent">{indent}</span>'
    return True


def _highlight(deadline: float, code: str, language: str, _attributes: str) -> str:
    """Returns the code as coloured HTML, or an empty string, for which the parser escapes it uncoloured."""
    too_large = len(code) > _MOST_CODE or any(len(line) > _LONGEST_LINE for line in code.split("\n"))
    if too_large or language.lower() not in _LANGUAGES:
        return ""
    lexed = get_lexer_by_name(language, stripnl=False).get_tokens(code)
    tokens = list(takewhile(lambda _: time.thread_time() < deadline, lexed))
    if time.thread_time() >= deadline:
        return ""
    html: str = pygments.format(tokens, HtmlFormatter(nowrap=True))
    return html if code.endswith("\n") else html.removesuffix("\n")


def _first_open_block(tokens: Sequence[Token], lines: Sequence[str]) -> tuple[int, int]:
    """Returns the token and the line from which more text may still change the HTML.

    That is the last block whose first line is whole, since a part of a line may yet join the block before it.
    """
    for index, token in reversed(list(enumerate(tokens))):
        if token.level == 0 and token.map and lines[token.map[0]].endswith("\n"):
            return index, token.map[0]
    return 0, 0


def _set_attributes(tokens: Sequence[Token]) -> None:
    """Makes links open in a new tab, and turns inline styles into classes."""
    for token in tokens:
        if token.type == "link_open":
            token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        if style := token.attrs.pop("style", None):  # a column's alignment; the page's policy forbids inline styles
            token.attrs["class"] = str(style).removeprefix("text-align:")
        _set_attributes(token.children or ())
