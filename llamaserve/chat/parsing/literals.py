"""Reads JSON, and the near-JSON that models write, and emits strict JSON as it goes."""

import json
import re

from llamaserve.chat.parsing.cursor import Cursor, Emit, Mismatch, Reading

_MAX_DEPTH = 64
_QUOTES = ('"', "'")
_LISTS = {"[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r'[^:=,(){}<"\n]*')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile("[0-9a-fA-F]{4}")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


def escape(text: str) -> str:
    """Returns the text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def to_json(text: str) -> str | None:
    """Returns strict JSON for a text that is exactly one value, and None for any other."""
    cursor = Cursor(text.strip(), ended=True)
    pieces: list[str] = []
    try:
        next(LiteralReader(cursor, pieces.append).value(), None)
    except Mismatch:
        return None
    return "".join(pieces) if cursor.exhausted else None


class LiteralReader:
    """Each method reads one part of a value from the cursor, and emits it as JSON, or raises Mismatch."""

    def __init__(self, cursor: Cursor, emit: Emit, raw_quote: str = "") -> None:
        self._cursor = cursor
        self._emit = emit
        self._quotes = (*_QUOTES, raw_quote) if raw_quote else _QUOTES

    def value(self, depth: int = 0) -> Reading[None]:
        if depth > _MAX_DEPTH:
            raise Mismatch
        yield from self._cursor.skip_space()
        opener = yield from self._cursor.take("{", *_LISTS, *self._quotes)
        if opener == "{":
            yield from self.members("}", depth + 1)
        elif opener in _LISTS:
            self._emit("[")
            yield from self._elements(_LISTS[opener], depth + 1, with_keys=False)
            self._emit("]")
        elif opener:
            yield from self._string(opener)
        else:
            yield from self._scalar()

    def members(self, closer: str, depth: int = 0) -> Reading[None]:
        """Reads an object, from after its opening bracket."""
        self._emit("{")
        yield from self._elements(closer, depth, with_keys=True)
        self._emit("}")

    def more(self, closer: str, first: bool) -> Reading[bool]:
        """Takes the comma before another element and returns True, or takes the closer and returns False."""
        yield from self._cursor.skip_space()
        if not first and (yield from self._cursor.expect(",", closer)) == closer:
            return False
        yield from self._cursor.skip_space()
        return not (yield from self._cursor.take(closer))

    def _elements(self, closer: str, depth: int, with_keys: bool) -> Reading[None]:
        first = True
        while (yield from self.more(closer, first)):
            self._emit("" if first else ", ")
            if with_keys:
                yield from self._key()
            yield from self.value(depth)
            first = False

    def _key(self) -> Reading[None]:
        quote = yield from self._cursor.take(*self._quotes)
        if quote:
            yield from self._string(quote)
        else:
            key = (yield from self._cursor.run(_BARE_KEY)).strip()
            if not key:
                raise Mismatch
            self._emit(f'"{escape(key)}"')
        yield from self._cursor.skip_space()
        yield from self._cursor.expect(":", "=")
        self._emit(": ")

    def _scalar(self) -> Reading[None]:
        word = yield from self._cursor.run(_WORD)
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise Mismatch
        self._emit(_CONSTANTS.get(word, word))

    def _string(self, quote: str) -> Reading[None]:
        stops = (quote, "\\") if quote in _QUOTES else (quote,)
        self._emit('"')
        while (yield from self._cursor.until(stops, lambda text: self._emit(escape(text)))) == "\\":
            self._cursor.advance(1)
            self._emit((yield from self._escape_sequence()))
        yield from self._cursor.expect(quote)
        self._emit('"')

    def _escape_sequence(self) -> Reading[str]:
        """Reads what follows a backslash, and returns it as JSON writes it."""
        letter = yield from self._cursor.take(*"\"\\/bfnrt'")
        if letter:
            return letter if letter == "'" else "\\" + letter
        if (yield from self._cursor.peek("u")) and _HEX.fullmatch((yield from self._cursor.ahead(5))[1:]):
            return "\\" + self._cursor.advance(5)
        return "\\\\"  # as in a regular expression or a Windows path: the backslash is meant
