"""Reads a page's words with their places, in the order in which the file draws them."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import mode
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

from llamaserve.core.text import join_surrogates

UNREADABLE = "\ufffd"  # stands for a glyph whose font does not say which character it is

_JOINED_HYPHEN = re.compile("[\x02\ufffe]")  # PDFium's mark for a hyphen at a line's end, whose line break it drops
_WORD = re.compile(r"[^\s\x02\ufffe\0]+[\x02\ufffe]?|[\x02\ufffe]")
_CONTROL = re.compile("[\x00-\x1f]")
_SAMPLES = 50  # of a page's characters, which tell the direction of its text
# Shares of a character's height, chosen by hand.
_EXPONENT_HEIGHT = 0.85  # at most
_USUAL_WIDTH = 0.7  # at most, on average over a word
_SPACE_WIDTH = 0.5  # at least


class Box(NamedTuple):
    """A rectangle in points, as the reader holds the page: text runs to the right, and `top` is less than `bottom`."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def of(cls, corners: Sequence[float], turn: int) -> "Box":
        """Converts two corners from the PDF's coordinates, in which the text is turned clockwise by `turn` quarters."""
        x1, y1, x2, y2 = corners
        for _ in range(turn):
            x1, y1, x2, y2 = -y1, x1, -y2, x2
        left, right = (x1, x2) if x1 < x2 else (x2, x1)
        return cls(left, -y2, right, -y1) if y1 < y2 else cls(left, -y1, right, -y2)

    def union(self, other: "Box") -> "Box":
        return Box(
            self.left if self.left < other.left else other.left,  # this runs for every word, and `min` is slower
            self.top if self.top < other.top else other.top,
            self.right if self.right > other.right else other.right,
            self.bottom if self.bottom > other.bottom else other.bottom,
        )

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def holds_centre_of(self, other: "Box") -> bool:
        return self.left <= other.centre <= self.right and self.top <= other.middle <= self.bottom

    def is_level_with(self, other: "Box") -> bool:
        return abs(self.middle - other.middle) <= min(self.height, other.height) / 2

    def gap_to(self, other: "Box") -> float:
        """Returns the horizontal space between the two, which is negative if one is over the other."""
        return max(other.left - self.right, self.left - other.right)


class Word(NamedTuple):
    text: str
    box: Box


def read_words(page: pypdfium2.PdfPage) -> tuple[list[Word], int]:
    """Returns the page's words, and their turn for `Box.of`. There are none if most are unreadable."""
    characters = page.get_textpage()
    handle, count = characters.raw, characters.count_chars()
    unmapped = {index for index in range(count) if raw.FPDFText_HasUnicodeMapError(handle, index)}
    if len(unmapped) >= count / 2:
        return [], -page.get_rotation() // 90 % 4
    samples = range(0, count, count // _SAMPLES + 1)
    turn = mode(round(raw.FPDFText_GetCharAngle(handle, index) / (math.pi / 2)) % 4 for index in samples)
    text = characters.get_text_range()
    if unmapped or len(text) != count:  # the indices of its characters must be those of their boxes
        codes = (raw.FPDFText_GetUnicode(handle, index) for index in range(count))
        text = "".join(UNREADABLE if index in unmapped else chr(code) for index, code in enumerate(codes))
    rectangle = raw.FS_RECTF()

    def box_at(index: int) -> Box:
        raw.FPDFText_GetLooseCharBox(handle, index, rectangle)
        return Box.of((rectangle.left, rectangle.bottom, rectangle.right, rectangle.top), turn)

    words: list[Word] = []
    for found in _WORD.finditer(text):
        word, (start, end) = found[0], found.span()
        first, last = box_at(start), box_at(end - 1)
        box, height = first.union(last), first.height
        last_letter = box_at(end - 2) if word[-1] in ".,;:)" and len(word) > 1 else last
        if last_letter.height < _EXPONENT_HEIGHT * height or box.width > _USUAL_WIDTH * height * len(word):
            words += _split_by_boxes(word, [box_at(index) for index in range(start, end)])
        else:
            words.append(Word(_clean(word), box))
    return words, turn


def _split_by_boxes(word: str, boxes: list[Box]) -> Iterator[Word]:
    """Reads a word that has an odd shape character by character.

    PDFium can join the numbers of two cells, so a gap ends a word. A ^ goes before raised characters, so that ten to
    the sixth does not read as 106.
    """
    base = whole = previous = boxes[0]
    text, was_raised = "", False
    for character, box in zip(word, boxes, strict=True):
        if box.gap_to(previous) > _SPACE_WIDTH * base.height:
            yield Word(_clean(text), whole)
            base, whole, text = box, box, ""
        is_raised = box.height < _EXPONENT_HEIGHT * base.height and box.middle < base.middle
        text += "^" * (is_raised and not was_raised) + character
        whole, previous, was_raised = whole.union(box), box, is_raised
    yield Word(_clean(text), whole)


def _clean(word: str) -> str:
    if word.isascii() and word.isprintable():
        return word
    return join_surrogates(_CONTROL.sub(UNREADABLE, _JOINED_HYPHEN.sub("-", word)))
