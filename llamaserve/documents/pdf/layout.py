"""Turns a page's words into lines of text and rows of tables.

Prose keeps the order in which the file draws it, which is the reading order even with several columns. Short texts
that stand level with each other are a row, whenever they are drawn: a form is often drawn before its answers.
"""

import math
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from llamaserve.documents.document import table_row
from llamaserve.documents.pdf.grids import Grid, find_grids
from llamaserve.documents.pdf.words import Box, Word

# These were chosen by hand.
_WIDE_GAP = 0.8  # of the height of a line
_LONG_LINE = 10  # times its height, which is about 25 letters
_LINES_OF_PROSE = 3  # long ones in one column
_LIST_MARKER = re.compile(r"\W|\(?\w{1,3}[.)]")  # a tab after one starts no column


class _Phrase:
    """A run of words with no wide gap in it."""

    def __init__(self, word: Word) -> None:
        self.words = [word]
        self.box = word.box

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    def add(self, word: Word) -> None:
        self.words.append(word)
        self.box = self.box.union(word.box)

    def continues_with(self, word: Word) -> bool:
        return self.box.gap_to(word.box) < _WIDE_GAP * word.box.height or bool(_LIST_MARKER.fullmatch(self.text))


class _Line:
    def __init__(self, word: Word, is_final: bool = False) -> None:
        self.phrases = [_Phrase(word)]
        self.is_final = is_final  # nothing that is level with it joins it

    @property
    def box(self) -> Box:
        return self.phrases[0].box

    def add(self, word: Word) -> None:
        if self.phrases[-1].continues_with(word):
            self.phrases[-1].add(word)
        else:
            self.phrases.append(_Phrase(word))


def lay_out(words: list[Word], rules: list[Box]) -> list[str]:
    """Returns the page's lines."""
    grids = find_grids(rules)
    return _as_text(_with_ruled_tables(words, grids) if grids else words)


def with_answers(words: list[Word], answers: list[Word]) -> list[Word]:
    """Puts each answer of a form beside the nearest word on its line, or else after the text above it."""
    places: list[tuple[float, Word]] = list(enumerate(words))
    for answer in sorted(answers, key=lambda answer: answer.box.left):
        box = answer.box
        level = [(word.box.gap_to(box), index) for index, word in enumerate(words) if word.box.is_level_with(box)]
        if level:
            _, index = min(level)
            places.append((index + (0.5 if words[index].box.centre < box.centre else -0.5), answer))
        else:
            above = [
                (round(word.box.middle), index) for index, word in enumerate(words) if word.box.middle < box.middle
            ]
            places.append((max(above, default=(0, -1))[1] + 0.5, answer))
    return [word for _, word in sorted(places, key=lambda place: place[0])]


def _as_text(items: Sequence[Word | _Line]) -> list[str]:
    lines = _drawn_lines(items)
    _mark_prose(lines)
    texts: list[str] = []
    for is_table, group in groupby(_join_level_lines(lines), lambda line: len(line.phrases) > 1):
        rows = [line.phrases for line in group]
        texts += _unruled_table(rows) if is_table else (row[0].text for row in rows)
    return texts


def _with_ruled_tables(words: list[Word], grids: list[Grid]) -> list[Word | _Line]:
    """Replaces the words of each ruled table with its rows, at the place of its first word."""
    grids = sorted(grids, key=lambda grid: grid.box.area)  # an inner table takes its words first
    places = [next((grid for grid in grids if grid.box.holds_centre_of(word.box)), None) for word in words]
    items: list[Word | _Line] = []
    done = set()
    for word, grid in zip(words, places, strict=True):
        if grid is None:
            items.append(word)
        elif grid.box not in done:
            done.add(grid.box)
            rows = grid.rows([each for each, place in zip(words, places, strict=True) if place is grid], _as_text)
            items.append(_Line(Word("\n".join(rows), grid.box), is_final=True))
    return items


def _drawn_lines(items: Sequence[Word | _Line]) -> list[_Line]:
    """Groups words that follow each other into lines, and within a line into phrases."""
    lines: list[_Line] = []
    for item in items:
        if isinstance(item, _Line):
            lines.append(item)
        elif lines and not lines[-1].is_final and lines[-1].phrases[-1].box.is_level_with(item.box):
            lines[-1].add(item)
        else:
            lines.append(_Line(item))
    return lines


def _mark_prose(lines: list[_Line]) -> None:
    """Makes final the lines of each column of prose, but for short ones at its end, which may start a table."""
    columns = [lines[:1]]
    for above, line in pairwise(lines):
        if not (len(above.phrases) == len(line.phrases) == 1 and _is_under(line.box, above.box)):
            columns.append([])
        columns[-1].append(line)
    for column in columns:
        long = [index for index, line in enumerate(column) if _is_long(line.phrases[0])]
        if len(long) >= _LINES_OF_PROSE:
            for index, line in enumerate(column):
                line.is_final |= index <= long[-1] or line.phrases[0].text.endswith(".")


def _is_long(phrase: _Phrase) -> bool:
    """Returns whether a phrase may be a line of prose. A form's label or question is none."""
    return phrase.box.width >= _LONG_LINE * phrase.box.height and not phrase.text.endswith((":", "?", "_"))


def _is_under(box: Box, above: Box) -> bool:
    return box.middle > above.middle and box.gap_to(above) < 0


def _join_level_lines(lines: list[_Line]) -> list[_Line]:
    """Moves each line's phrases into the first line that is level with it, unless either is final."""
    joined = set()
    movable = sorted((line.box.middle, index) for index, line in enumerate(lines) if not line.is_final)
    level: list[list[int]] = []
    for _, index in movable:
        if level and lines[level[-1][0]].box.is_level_with(lines[index].box):
            level[-1].append(index)
        else:
            level.append([index])
    for first, *others in map(sorted, level):
        if others:
            phrases = [phrase for index in (first, *others) for phrase in lines[index].phrases]
            phrases.sort(key=lambda phrase: phrase.box.left)
            leftmost, *rest = (word for phrase in phrases for word in phrase.words)
            lines[first] = _Line(leftmost)
            for word in rest:
                lines[first].add(word)
            joined.update(others)
    return [line for index, line in enumerate(lines) if index not in joined]


def _unruled_table(rows: list[list[_Phrase]]) -> Iterator[str]:
    """Yields the rows. Each cell keeps its column, however many before it are empty."""
    lefts = {round(phrase.box.left, 1) for row in rows for phrase in row}
    rows = [[cell for phrase in row for cell in _split_at(lefts, phrase)] for row in rows]
    rows.sort(key=lambda row: row[0].box.middle)
    starts = _column_starts(rows)
    for row in rows:
        cells: list[str] = []
        for phrase in sorted(row, key=lambda phrase: phrase.box.left):
            column = bisect(starts, phrase.box.left) - 1
            cells += [*[""] * (column - len(cells)), phrase.text]
        yield table_row(cells + [""] * (len(starts) - len(cells)))


def _split_at(lefts: set[float], phrase: _Phrase) -> list[_Phrase]:
    """Splits a phrase where another row starts a cell. A spreadsheet sets a number close to the text on its right."""
    cells: list[_Phrase] = []
    for word in phrase.words:
        if cells and round(word.box.left, 1) not in lefts:
            cells[-1].add(word)
        else:
            cells.append(_Phrase(word))
    return cells


def _column_starts(rows: list[list[_Phrase]]) -> list[float]:
    """Returns where the columns start, which is after each gap that all rows share."""
    columns: list[tuple[float, set[int]]] = [(-math.inf, set())]  # each with the rows that have a cell in it
    end = -math.inf
    for box, number in sorted((phrase.box, number) for number, row in enumerate(rows) for phrase in row):
        if box.left > end:
            columns.append((box.left, set()))
        columns[-1][1].add(number)
        end = max(end, box.right)
    # A heading that is set to the left may end before its numbers start. They are one column.
    return [start for (_, before), (start, filled) in pairwise(columns) if before != {0} or 0 in filled]
