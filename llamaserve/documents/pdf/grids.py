"""Reads the tables that a page draws with rules. Their cells may be empty, merged or wrapped."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from llamaserve.documents.document import table_row
from llamaserve.documents.pdf.graphics import THICKEST_RULE
from llamaserve.documents.pdf.words import Box, Word


@dataclass(frozen=True)
class Grid:
    box: Box
    xs: list[float]  # of the rules between its columns
    ys: list[float]  # of the rules between its rows
    verticals: list[Box]

    def rows(self, words: list[Word], lay_out: Callable[[list[Word]], list[str]]) -> Iterator[str]:
        """Yields a line for each row that holds any of the words. `lay_out` reads a row that no rule divides."""
        by_row = defaultdict(list)
        for word in words:
            by_row[bisect(self.ys, word.box.middle)].append(word)
        for _, row in sorted(by_row.items()):
            cells = self._cells(row)
            if not self._walls(row):
                yield from lay_out(row)
            elif self._holds_several_rows(cells):
                order = {word: index for index, word in enumerate(row)}
                for line in _lines(sorted(row, key=lambda word: word.box.middle)):
                    yield table_row(_text(sorted(cell, key=order.__getitem__)) for cell in self._cells(line))
            else:
                yield table_row(map(_text, cells))

    def _cells(self, row: list[Word]) -> list[list[Word]]:
        """Sorts a row's words into columns. Those of merged cells go to the first."""
        walls = self._walls(row)
        cells: list[list[Word]] = [[] for _ in range(len(self.xs) + 1)]
        for word in row:
            before = bisect(walls, word.box.centre)
            cells[bisect(self.xs, walls[before - 1] + THICKEST_RULE) if before else 0].append(word)
        return cells

    def _walls(self, row: list[Word]) -> list[float]:
        """Returns the positions of the rules that divide a row."""
        y = row[0].box.middle  # rules that meet there may leave a point between them
        crossing = (rule.centre for rule in self.verticals if rule.top - 1 <= y <= rule.bottom + 1)
        return _inner_positions(crossing, self.box.left, self.box.right)

    def _holds_several_rows(self, cells: list[list[Word]]) -> bool:
        """Returns whether the cells' lines are rows with no rules between them, as on a bank statement."""
        tall = [lines for lines in map(_lines, cells) if len(lines) > 1]
        has_column_of_numbers = any(all(map(_is_mostly_digits, lines)) for lines in tall)
        return len(tall) > 1 and (has_column_of_numbers or len(self.ys) <= 2)


def find_grids(rules: list[Box]) -> list[Grid]:
    """Returns a grid for each group of touching rules that divides its area both ways."""
    grids = []
    for box, group in _touching_groups(rules):
        verticals = [rule for rule in group if rule.height > THICKEST_RULE]
        xs = _inner_positions((rule.centre for rule in verticals), box.left, box.right)
        ys = _inner_positions((rule.middle for rule in group if rule.height <= THICKEST_RULE), box.top, box.bottom)
        if xs and ys:
            grids.append(Grid(box, xs, ys, verticals))
    return grids


def _touching_groups(rules: list[Box]) -> list[tuple[Box, list[Box]]]:
    """Returns each group's box and its rules."""
    closed: list[tuple[Box, list[Box]]] = []  # these end above the rules that are still to come
    groups: list[tuple[Box, list[Box]]] = []
    for rule in sorted(rules, key=lambda rule: rule.top):
        box, members, others = rule, [rule], []
        for group in groups:
            if group[0].bottom + THICKEST_RULE < rule.top:
                closed.append(group)
            elif group[0].gap_to(rule) <= THICKEST_RULE and any(_touch(rule, each) for each in reversed(group[1])):
                box, members = box.union(group[0]), group[1] + members
            else:
                others.append(group)
        groups = [*others, (box, members)]
    return closed + groups


def _touch(first: Box, second: Box) -> bool:
    return max(first.gap_to(second), first.top - second.bottom, second.top - first.bottom) <= THICKEST_RULE


def _inner_positions(positions: Iterable[float], start: float, end: float) -> list[float]:
    """Returns the distinct positions between the two edges. A double rule counts once."""
    distinct = [start]
    for position in sorted(positions):
        if distinct[-1] + 2 * THICKEST_RULE < position < end - 2 * THICKEST_RULE:
            distinct.append(position)
    return distinct[1:]


def _lines(words: list[Word]) -> list[list[Word]]:
    lines: list[list[Word]] = []
    for word in words:
        if lines and lines[-1][0].box.is_level_with(word.box):
            lines[-1].append(word)
        else:
            lines.append([word])
    return lines


def _text(words: list[Word]) -> str:
    """Returns a cell's text. Wrapped lines are joined, but a number keeps its own line."""
    text = ""
    for line in _lines(words):
        if text:
            text += "" if text.endswith("-") else "\n" if _is_mostly_digits(line) else " "
        text += " ".join(word.text for word in line)
    return text


def _is_mostly_digits(line: list[Word]) -> bool:
    text = "".join(word.text for word in line)
    return sum(map(str.isdigit, text)) > sum(map(str.isalpha, text))
