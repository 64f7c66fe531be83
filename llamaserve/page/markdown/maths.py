r"""Renders TeX between `$`, `$$`, `\(` or `\[` in Markdown as MathML, which browsers draw by themselves."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.commands import FUNCTIONS
from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from llamaserve.page.markdown.budget import Budget

_LONGEST = 2_000  # characters
_MOST_LINES = 60
_TEX = rf"(?:[^\\$`]|\\[^(\[]){{1,{_LONGEST}}}?"
_DISPLAY = rf"\$\$(?P<dollars>{_TEX})\$\$|\\\[(?P<brackets>{_TEX})\\\]"
# Pandoc's rule keeps prices as text: no blank just inside a dollar, and no digit after the second.
# No letter or opening bracket may follow either, which keeps a shell's variables.
_DOLLAR = rf"(?<![0-9A-Za-z$])\$(?!\s)(?P<dollar>{_TEX})(?<!\s)\$(?![0-9A-Za-z{{(])"
_INLINE = rf"\\\((?P<parentheses>{_TEX})\\\)|{_DOLLAR}"
_BLOCK = re.compile(_DISPLAY)
FORMULA = re.compile(f"{_DISPLAY}|{_INLINE}")
_MACRO = re.compile(r"\\(?:[a-z]*(?:command|environment)|[egx]?def|let|DeclareMathOperator)\b")  # may grow without end
_ALIGNED = re.compile(r"(\\(?:begin|end))\{aligned\}")  # which the converter knows only by another name
_PERCENT = re.compile(r"(?<!\\)((?:\\\\)*)%")  # a model means per cent by it, where TeX starts a comment
_TEXT = re.compile(r"\\(?:text[a-z]*|[fhm]box)\s*\{[^}]*\}")
# The letters and digits that say how a formula looks, and are no part of what it says.
_MARKUP = re.compile(
    r"""
      \\begin\{(?:(?:sub)?array|alignat\*?)\}\{[^}]*\}
    | \\(?:begin|end|color|textcolor|hspace)\{[^}]*\}
    | \\\\(?:\[[^]]*\])?
    | \\[A-Za-z]+
    """,
    re.VERBOSE,
)
_UNSHOWN = frozenset("\\{}[]^_&~'*.,:;!|")  # TeX's own marks, and those that it may draw as a space or another sign

_TAGS = frozenset(
    {"math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mfrac", "msqrt", "mroot", "mstyle", "mpadded", "mphantom"}
    | {"msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd", "menclose"}
)
_ATTRIBUTES = frozenset(
    {"display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "notation", "columnalign", "linebreak"}
    | {"accent", "form", "largeop", "movablelimits", "stretchy", "lspace", "rspace", "minsize", "maxsize", "width"}
)


def maths_plugin(parser: MarkdownIt, budget: Budget) -> None:
    def render(_renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
        """Returns a formula's MathML, or else its TeX as written."""
        token = tokens[index]
        mathml = budget.may_decorate() and _to_mathml(token.content, token.meta["display"])
        return mathml or f'<code class="tex">{escape(token.markup)}</code>'

    parser.block.ruler.before("table", "maths", _block_rule, {"alt": ["paragraph", "blockquote", "list"]})
    parser.inline.ruler.before("escape", "maths", _inline_rule)
    parser.add_render_rule("maths", render)


def _block_rule(state: StateBlock, first: int, last: int, silent: bool) -> bool:
    """Parses a formula on lines of its own, before a line of it can pass for a list item or a heading's underline."""
    if state.is_code_block(first) or not state.src.startswith(("$$", r"\["), state.bMarks[first] + state.tShift[first]):
        return False
    text = state.getLines(first, min(last, first + _MOST_LINES), state.blkIndent, False).lstrip()
    found = _BLOCK.match(text)
    if not found or "\n\n" in found[0] or text[found.end() :].partition("\n")[0].strip():
        return False
    if not silent:
        state.line = first + found[0].count("\n") + 1
        token = state.push("maths", "math", 0)
        token.map = [first, state.line]
        _set_formula(token, found)
    return True


def _inline_rule(state: StateInline, silent: bool) -> bool:
    """Parses a formula inside a paragraph."""
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        _set_formula(state.push("maths", "math", 0), found)
    state.pos = found.end()
    return True


def _set_formula(token: Token, found: re.Match[str]) -> None:
    assert found.lastgroup
    token.markup, token.content = found[0], found[found.lastgroup]
    token.meta["display"] = found.lastgroup in ("dollars", "brackets")


def _to_mathml(tex: str, is_display: bool) -> str | None:
    """Converts a formula. Returns None if that fails, or leaves out a part of it."""
    if _MACRO.search(tex):
        return None
    source = _PERCENT.sub(r"\1\\%", _ALIGNED.sub(r"\1{align*}", tex))
    source = _TEXT.sub(lambda found: found[0].replace(r"\%", "&#x25;"), source)  # where the converter reads no escape
    with suppress(Exception):  # its errors have no common base
        root = convert_to_element(source, display="block" if is_display else "inline")
        shown = _characters(_visible_text(root))
        if shown and _characters(_MARKUP.sub("", tex)) <= shown:
            return _safe_mathml(root)
    return None


def _visible_text(node: Element) -> str:
    return "" if node.tag == "mphantom" else unescape(node.text or "") + "".join(map(_visible_text, node))


def _characters(text: str) -> Counter[str]:
    """Counts the characters that a formula must show, in whichever of Unicode's mathematical alphabets they are."""
    plain = unicodedata.normalize("NFKD", text).replace("\N{MINUS SIGN}", "-")
    return Counter(character for character in plain if not character.isspace() and character not in _UNSHOWN)


def _safe_mathml(node: Element) -> str:
    """Writes only the allowed tags and attributes. The converter escapes no text, and lets TeX set a link or style."""
    if node.tag == "mi" and f"\\{node.text}" in FUNCTIONS:  # or `n \log n` would be drawn as one word
        return f'<mo lspace="0.17em" rspace="0.17em">{node.text}</mo>'
    tag = node.tag if node.tag in _TAGS else "mrow"
    attributes = "".join(f' {name}="{escape(value)}"' for name, value in node.items() if name in _ATTRIBUTES)
    return f"<{tag}{attributes}>{escape(unescape(node.text or ''))}{''.join(map(_safe_mathml, node))}</{tag}>"
