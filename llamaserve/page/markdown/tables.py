"""Parses tables so that each row keeps the cells that it has.

markdown-it's own rule drops the cells past the header's, and fills short rows up, which takes quadratic memory.
"""

import re
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock

from llamaserve.page.markdown.budget import Budget
from llamaserve.page.markdown.maths import FORMULA

_DASHES = re.compile(r"\s*(:?)-+(:?)\s*")
_ALIGNMENTS = {(":", ""): "left", (":", ":"): "center", ("", ":"): "right"}
_BAR = re.compile(r"(?<!\\)(?P<bar>\|)")
_BAR_OR_SPAN = re.compile(rf"(?<!`)(?P<ticks>`{{1,3}})[^`]+(?P=ticks)|{FORMULA.pattern}|{_BAR.pattern}")
_BARS_AS_OPERATOR = re.compile(r"(?<= )(?:\\\|){1,2}(?= )")


def tables_plugin(parser: MarkdownIt, budget: Budget) -> None:
    parser.block.ruler.at("table", partial(_table, budget), {"alt": ["paragraph"]})


def _table(budget: Budget, state: StateBlock, first: int, last: int, silent: bool) -> bool:
    if first + 1 >= last or not _is_row(state, first) or not _is_row(state, first + 1):
        return False
    alignments = _alignments(_line(state, first + 1), budget)
    if not alignments or "|" not in _line(state, first):
        return False
    header = _cells(_line(state, first), len(alignments), budget)
    if len(header) != len(alignments):
        return False
    if silent:
        return True

    table = state.push("table_open", "table", 1)
    _push_row(state, "th", header, alignments)
    other_blocks = state.md.block.ruler.getRules("blockquote")
    line = first + 2
    while line < last and _is_row(state, line) and not any(rule(state, line, last, True) for rule in other_blocks):
        _push_row(state, "td", _cells(_line(state, line), len(header), budget), alignments)
        line += 1
    state.push("table_close", "table", -1)
    table.map, state.line = [first, line], line
    return True


def _is_row(state: StateBlock, line: int) -> bool:
    return not state.isEmpty(line) and state.sCount[line] >= state.blkIndent and not state.is_code_block(line)


def _line(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] : state.eMarks[line]].strip()


def _alignments(line: str, budget: Budget) -> list[str]:
    """Returns each column's alignment from the line under a header, or nothing if it is another kind of line."""
    if line.strip("|:- \t") or "|" not in line or line.startswith("- "):
        return []
    columns = [_DASHES.fullmatch(cell) for cell in _split(line, _BAR, budget)]
    return [_ALIGNMENTS.get((found[1], found[2]), "") for found in columns if found] if all(columns) else []


def _cells(line: str, columns: int, budget: Budget) -> list[str]:
    """Splits a row. If that gives too many cells, a bar in code or in a formula is taken as a part of it."""
    cells = _split(line, _BAR, budget)
    if len(cells) > columns:
        cells = _split(line, _BAR_OR_SPAN, budget)
    # In code, `a \| b` is a bar that was escaped for the table, while grep's `a\|b` needs its backslash.
    return [cell if FORMULA.search(cell) else _BARS_AS_OPERATOR.sub(_unescaped, cell) for cell in cells]


def _unescaped(found: re.Match[str]) -> str:
    return found[0].replace("\\", "")


def _split(line: str, pattern: re.Pattern[str], budget: Budget) -> list[str]:
    """Returns the cells between the pattern's bars. A bar at either end of the line only frames them."""
    cells, start = [], 0
    for found in pattern.finditer(line):
        budget.spend()
        if found["bar"]:
            if found.start():
                cells.append(line[start : found.start()].strip())
            start = found.end()
    return [*cells, line[start:].strip()] if start < len(line) else cells


def _push_row(state: StateBlock, tag: str, cells: Sequence[str], alignments: Sequence[str]) -> None:
    state.push("tr_open", "tr", 1)
    for text, alignment in zip_longest(cells, alignments[: len(cells)]):
        state.push(f"{tag}_open", tag, 1).attrs = {"class": alignment} if alignment else {}
        state.push("inline", "", 0).content = text
        state.push(f"{tag}_close", tag, -1)
    state.push("tr_close", "tr", -1)
