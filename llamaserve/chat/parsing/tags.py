"""Reads arguments that are plain text between tags, and emits them as a JSON object."""

from collections.abc import Callable

from llamaserve.chat.parsing.cursor import Cursor, Emit, Mismatch, Reading
from llamaserve.chat.parsing.formats import Tags
from llamaserve.chat.parsing.literals import escape, to_json
from llamaserve.chat.parsing.patterns import GAP, attempt, first_step, match

# How a value of each type but string can begin.
_INITIALS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}


def _typed(text: str, types: set[str]) -> str:
    """The text as JSON of one of the types. Failing that it is a string, so that the client sees what was written."""
    value = to_json(text)
    if value and "string" in types:
        is_fraction = value[0] in _INITIALS["number"] and not value.lstrip("-").isdigit()
        value = None if is_fraction and "number" not in types else value
    return value or f'"{escape(text)}"'


class TagReader:
    def __init__(self, cursor: Cursor, emit: Emit, tags: Tags, tail: str, types: Callable[[str], set[str]]) -> None:
        self._cursor = cursor
        self._emit = emit
        self._spellings = [pattern.split("$value") for pattern in (*tags.also, tags.argument)]
        self._tail = tail  # what follows the last argument
        self._types = types

    def arguments(self) -> Reading[None]:
        self._emit("{")
        comma = ""
        while True:
            yield from self._cursor.skip_space()
            if (yield from self._cursor.peek([first_step(self._tail)])):
                return self._emit("}")
            slots, closer = yield from self._open()
            key = slots["key"].strip()
            self._emit(f'{comma}"{escape(key)}": ')
            yield from self._value({"string"} if slots.get("is_string") == "true" else self._types(key), closer)
            comma = ", "

    def _open(self) -> Reading[tuple[dict[str, str], str]]:
        for head, closer in self._spellings:
            if (slots := (yield from attempt(self._cursor, head.removesuffix(GAP)))) is not None:
                if head.endswith(GAP):
                    yield from self._cursor.take(GAP)
                return slots, closer
        raise Mismatch

    def _value(self, types: set[str], closer: str) -> Reading[None]:
        initials = "".join(_INITIALS.get(name, "") for name in types)
        if "string" in types and not (yield from self._cursor.peek(initials)):
            self._emit('"')
            yield from self._text(closer, lambda text: self._emit(escape(text)))
            return self._emit('"')
        pieces: list[str] = []
        yield from self._text(closer, pieces.append)
        text = "".join(pieces)
        self._emit(_typed(text, types))

    def _text(self, closer: str, emit: Emit) -> Reading[None]:
        while found := (yield from self._cursor.until({closer, closer.lstrip(GAP)}, emit)):
            self._cursor.advance(len(found))
            if (yield from self._call_goes_on()):
                return
            emit(found)
        raise Mismatch

    def _call_goes_on(self) -> Reading[bool]:
        """A closing tag is part of the text unless another argument or the end of the call follows it."""
        start = self._cursor.position
        for pattern in (self._spellings[-1][0].removesuffix(GAP), self._tail):
            try:
                yield from match(self._cursor, GAP + pattern)
                found = True
            except Mismatch:
                found = self._cursor.exhausted
            self._cursor.rewind(start)
            if found:
                return True
        return False
