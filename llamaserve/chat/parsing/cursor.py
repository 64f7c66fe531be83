"""Text that is still arriving, read as if it were all there.

A reader is a generator that yields when it needs more text. It never sees where one piece ended and the next began,
so every split of a reply gives the same result.
"""

import io
import re
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the reader was looking for."""


class Cursor:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended  # no more text will come
        self._text = text
        self._index = 0
        self._offset = 0  # of `_text` in the whole reply
        self._whole = io.StringIO(text, newline="")  # `_text` is only its end, so that feeding copies little

    @property
    def position(self) -> int:
        return self._offset + self._index

    @property
    def exhausted(self) -> bool:
        """Returns whether the reply has ended and all of it has been taken."""
        return self.ended and self._index == len(self._text)

    def feed(self, text: str) -> None:
        self._whole.seek(0, io.SEEK_END)
        self._whole.write(text)
        self._offset = self.position
        self._text = self._text[self._index :] + text
        self._index = 0

    def rewind(self, position: int) -> None:
        """Goes back to an earlier position in the reply."""
        if position < self._offset:
            self._offset = self._whole.seek(position)
            self._text = self._whole.read()
        self._index = position - self._offset

    @contextmanager
    def lookahead(self) -> Iterator[None]:
        """Puts back all that the block takes."""
        start = self.position
        yield
        self.rewind(start)

    def since(self, position: int) -> str:
        """Returns the text from an earlier position up to the current one."""
        length = self.position - position
        self.rewind(position)
        return self.advance(length)

    def advance(self, length: int) -> str:
        """Takes and returns up to `length` characters of what has arrived."""
        text = self._text[self._index : self._index + length]
        self._index += len(text)
        return text

    def drop_rest(self) -> None:
        self._index = len(self._text)

    def ahead(self, length: int) -> Reading[str]:
        """Waits for the next `length` characters, and returns them without taking them."""
        while not self.ended and len(self._text) - self._index < length:
            yield
        return self._text[self._index : self._index + length]

    def peek(self, words: Collection[str]) -> Reading[str]:
        """Returns the longest of the words that comes next, without taking it, or nothing if none does."""
        while not self.ended and any(map(self._text_ends_inside, words)):
            yield
        return max((word for word in words if self._text.startswith(word, self._index)), key=len, default="")

    def take(self, *words: str) -> Reading[str]:
        """Works like `peek`, but takes the word."""
        return self.advance(len((yield from self.peek(words))))

    def expect(self, *words: str) -> Reading[str]:
        """Works like `take`, but raises Mismatch. If the reply ends inside a word, that part is taken first."""
        word = yield from self.take(*words)
        if word:
            return word
        if any(map(self._text_ends_inside, words)):
            self.drop_rest()
        raise Mismatch

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Takes and returns all that a regex of the form `[...]*` matches."""
        pieces: list[str] = []
        yield from self._emit_matching(characters, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, stops: Collection[str], emit: Emit) -> Reading[str]:
        """Emits the text before the first of the stops. Returns that stop, not yet taken, or "" at the end."""
        initials = re.escape("".join(sorted({stop[0] for stop in stops})))
        harmless = re.compile(f"[^{initials}]*" if stops else "(?s).*")
        while True:
            yield from self._emit_matching(harmless, emit)
            stop = yield from self.peek(stops)
            if stop or self.exhausted:
                return stop
            emit(self.advance(1))

    def _emit_matching(self, characters: re.Pattern[str], emit: Emit) -> Reading[None]:
        while True:
            match = characters.match(self._text, self._index)
            if match and match[0]:
                emit(self.advance(len(match[0])))
            if self.ended or self._index < len(self._text):
                return
            yield

    def _text_ends_inside(self, word: str) -> bool:
        return len(word) > len(self._text) - self._index and word.startswith(self._text[self._index :])
