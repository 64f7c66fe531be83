"""Colours fenced code."""

from collections.abc import Sequence
from html import escape
from itertools import takewhile

import pygments
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_all_lexers, get_lexer_by_name

from llamaserve.page.markdown.budget import Budget

_LANGUAGES = frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases)
# Some lexers take quadratic time, so code past either bound is left uncoloured.
_MOST_CODE = 50_000
_LONGEST_LINE = 1_000


def code_plugin(parser: MarkdownIt, budget: Budget) -> None:
    def render(_renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
        """Keeps all that follows the opening fence as a label, since that may be a file's name or the first line."""
        code, label = tokens[index].content, tokens[index].info.strip()
        html = _coloured(code, label.partition(" ")[0].lower(), budget) or escape(code)
        return f'<pre data-label="{escape(label)}"><code>{html}</code></pre>\n'

    parser.add_render_rule("fence", render)


def _coloured(code: str, language: str, budget: Budget) -> str | None:
    """Returns the code as coloured HTML, or None if it is to stay plain."""
    too_large = len(code) > _MOST_CODE or any(len(line) > _LONGEST_LINE for line in code.split("\n"))
    if too_large or language not in _LANGUAGES or not budget.may_decorate():
        return None
    lexed = get_lexer_by_name(language, stripnl=False).get_tokens(code)
    tokens = list(takewhile(lambda _: budget.may_decorate(), lexed))
    if "".join(text for _, text in tokens).rstrip("\n") != code.rstrip("\n"):  # time ran out, or the lexer lost text
        return None
    html: str = pygments.format(tokens, HtmlFormatter(nowrap=True))
    return html if code.endswith("\n") else html.removesuffix("\n")
