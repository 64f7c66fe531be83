"""Keeps the characters that Markdown takes for its marks where a model means them as text.

Models write paths, names and sums without backticks, and CommonMark would drop a part of each.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis, newline

_ESCAPED = frozenset("*_`$|#[]<>~")  # before any other character, a backslash is text
_LONGEST_PATH = 260  # Windows' own limit
_PATH_START = re.compile(r"\b[A-Za-z]:\\|(?<!\S)(?:\\|\.\.?|~|%\w+%)\\")
_UNESCAPING_BACKSLASH = re.compile(r"\\[\w.](?<!_)")
_WORD = re.compile(r"\S*")
_LITERAL_MARKS = re.compile(
    r"""
      __[A-Za-z0-9]\w{0,99}__(?!\w)        # __init__
    | (?<=[A-Za-z0-9)])\*(?=[A-Za-z0-9(])  # 2*x
    | (?<=[A-Za-z0-9)])\*\*(?=[0-9])       # x**2
    | \*\*?(?=(?:kw)?args\b)               # f(*args)
    | (?<=/)\*(?:\*(?=/)|(?!\*))           # src/**/*, or the start of a comment
    | \*(?=\.[a-z]|/(?!\S))                # *.py, or the end of a comment
    | \*{7,} | _{4,} | ~{3,}               # a line, or a blank to fill in
    """,
    re.VERBOSE,
)
_JOINED_MARK = re.compile(r"[A-Za-z0-9)]\*|[)/.]_")  # x**n, src/_old, self._cache


def literals_plugin(parser: MarkdownIt) -> None:
    parser.disable("entity")  # HTML stays text, and so does `&lt;`
    parser.inline.ruler.at("newline", _newline)
    parser.inline.ruler.at("escape", _backslash)
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.before("strikethrough", "literal_marks", _literal_marks)
    parser.core.ruler.push("numbers", _keep_numbers)


def _newline(state: StateInline, silent: bool) -> bool:
    """Keeps the blanks that start a line, since a paragraph may be code that nobody fenced."""
    start = state.pos
    if not newline(state, silent):
        return False
    indent = state.src[start + 1 : state.pos].expandtabs(4)
    if not silent and len(indent) > 1:
        state.push("html_inline", "", 0).content = f'<span class="indent">{indent}</span>'
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """Drops a backslash only where it escapes a mark, which it does not in a Windows path or a regular expression."""
    if state.src[state.pos] != "\\":
        return False
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if pair[1:] not in _ESCAPED:
        return _take(state, pair if pair == "\\\\" else "\\", silent)
    if not _is_in_path(state.src, state.pos):
        state.pos += 1
        return _take(state, pair[1], silent)
    ends_span = pair == "\\`" or state.src.startswith("\\**", state.pos)  # as in **C:\Users\**
    return _take(state, "\\" if ends_span else pair, silent)


def _is_in_path(text: str, backslash: int) -> bool:
    """Whether a path began earlier in the line, or the word has another backslash that escapes nothing."""
    line = text[max(0, backslash - _LONGEST_PATH) : backslash + 1].rpartition("\n")[2]
    rest = _WORD.match(text, backslash + 1, backslash + _LONGEST_PATH)
    assert rest  # it matches an empty string too
    return bool(_PATH_START.search(line) or _UNESCAPING_BACKSLASH.search(line.split()[-1] + rest[0]))


def _literal_marks(state: StateInline, silent: bool) -> bool:
    found = _LITERAL_MARKS.match(state.src, state.pos, state.posMax)
    return found is not None and _take(state, found[0], silent)


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Lets marks that are joined to the word before them end an emphasis, and not begin one."""
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    if start and _JOINED_MARK.match(state.src, start - 1):
        for delimiter in state.delimiters[known:]:
            delimiter.open = False
    return True


def _take(state: StateInline, text: str, silent: bool) -> bool:
    """Moves past `text`, which is shown as it is."""
    if not silent:
        state.push("text", "", 0).content = text
    state.pos += len(text)
    return True


def _keep_numbers(state: StateCore) -> None:
    """Gives each item of a list the number that was written. Only `1.` after `1.` is left to count up."""
    previous: dict[int, str] = {}  # by the depth of the list
    for token in state.tokens:
        if token.type == "list_item_open" and token.info:
            if not token.info == previous.get(token.level) == "1":
                token.attrs["value"] = int(token.info)
            previous[token.level] = token.info
