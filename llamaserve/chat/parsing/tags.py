"""Reads arguments that are plain text between tags, and emits them as a JSON object."""

from llamaserve.chat.parsing.cursor import Cursor, Emit, Mismatch, Reading
from llamaserve.chat.parsing.formats import Tags
from llamaserve.chat.parsing.literals import escape, to_json
from llamaserve.chat.parsing.patterns import GAP, attempt, first_step, match, words
from llamaserve.chat.schemas.branches import argument_names, argument_types
from llamaserve.core.requests import JsonSchema

# How a value of each type but string can begin.
_INITIALS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}


def _to_typed_json(text: str, types: set[str]) -> str:
    """Returns the text as JSON of one of the types, or else as a string, so that the client sees what was written."""
    value = to_json(text)
    if value and "string" in types:
        is_fraction = value[0] in _INITIALS["number"] and not value.lstrip("-").isdigit()
        value = None if is_fraction and "number" not in types else value
    return value or f'"{escape(text)}"'


class TagReader:
    def __init__(self, cursor: Cursor, emit: Emit, tags: Tags, tail: str, parameters: JsonSchema) -> None:
        self._cursor = cursor
        self._emit = emit
        self._patterns = [pattern.split("$value") for pattern in (*tags.also, tags.argument)]
        self._head = self._patterns[-1][0].removesuffix(GAP)
        self._tail = tail  # what follows the last argument
        self._unseen_keys = argument_names(parameters)
        self._parameters = parameters
        self._comma = ""

    def arguments(self) -> Reading[None]:
        self._emit("{")
        while True:
            yield from self._cursor.skip_space()
            if (yield from self._cursor.peek([first_step(self._tail)])):
                return self._emit("}")
            slots, closer = yield from self._read_opening_tag()
            key = slots["key"].strip()
            self._unseen_keys.discard(key)
            types = {"string"} if slots.get("is_string") == "true" else argument_types(self._parameters, key)
            yield from self._read_value(key, types, closer)

    def _read_opening_tag(self) -> Reading[tuple[dict[str, str], str]]:
        """Reads the tag that opens an argument. Returns its slots, and the pattern that will close the value."""
        for head, closer in self._patterns:
            slots = yield from attempt(self._cursor, head.removesuffix(GAP))
            if slots is not None:
                if head.endswith(GAP):
                    yield from self._cursor.take(GAP)
                return slots, closer
        raise Mismatch

    def _read_value(self, key: str, types: set[str], closer: str) -> Reading[None]:
        """Reads one value. What can only be a string is streamed, and anything else is read whole to find its type."""
        initials = "".join(_INITIALS.get(name, "") for name in types)
        if "string" in types and not (yield from self._cursor.peek(initials)):
            self._emit_member(key, '"')
            yield from self._read_text(closer, lambda text: self._emit(escape(text)))
            return self._emit('"')
        pieces: list[str] = []
        yield from self._read_text(closer, pieces.append)
        text = "".join(pieces)
        if text.strip():
            self._emit_member(key, _to_typed_json(text, types))
        elif "null" in types:  # otherwise an empty tag is an argument left out
            self._emit_member(key, "null")

    def _emit_member(self, key: str, value: str) -> None:
        self._emit(f'{self._comma}"{escape(key)}": {value}')
        self._comma = ", "

    def _read_text(self, closer: str, emit: Emit) -> Reading[None]:
        """Emits a value's text, up to its closing tag or, if the model forgot that, up to what would follow it."""
        padding = GAP if closer.startswith(GAP) else ""
        tags = closer.lstrip(GAP), first_step(self._head), first_step(self._tail)
        stops = {gap + tag: tag for tag in tags for gap in (padding, "")}
        while found := (yield from self._cursor.until(stops, emit)):
            start = self._cursor.position
            if stops[found] == tags[0]:
                self._cursor.advance(len(found))
                if (yield from self._is_real_closer()):
                    return
            elif (yield from self._is_past_the_value()):
                return
            self._cursor.rewind(start)
            emit(self._cursor.advance(len(found)))
        raise Mismatch

    def _is_real_closer(self) -> Reading[bool]:
        """Returns whether another argument or the call's end comes next. If not, the closing tag was only text."""
        for pattern in (self._head, first_step(self._tail)):
            with self._cursor.lookahead():
                try:
                    yield from match(self._cursor, GAP + pattern)
                    return True
                except Mismatch:
                    if self._cursor.exhausted:
                        return True
        return False

    def _is_past_the_value(self) -> Reading[bool]:
        """Returns whether a new argument or the call's end starts here, although the value was not closed."""
        with self._cursor.lookahead():
            slots = yield from attempt(self._cursor, GAP + self._head)
            if slots:
                return slots["key"] in self._unseen_keys
            if (yield from attempt(self._cursor, GAP + self._tail)) is None:
                return False
            # One closing tag may be part of the text, so it counts only at the very end of the reply.
            yield from self._cursor.skip_space()
            return len(words(self._tail)) > 1 or self._cursor.exhausted
