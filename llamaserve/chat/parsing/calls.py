"""Reads tool calls in any of the formats."""

import json
from collections.abc import Mapping
from contextlib import suppress

from llamaserve.chat.parsing.cursor import Cursor, Mismatch, Reading
from llamaserve.chat.parsing.deltas import DeltaBuilder
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.parsing.literals import LiteralReader, to_json
from llamaserve.chat.parsing.patterns import GAP, attempt, first_step, is_tag, match
from llamaserve.chat.parsing.tags import TagReader
from llamaserve.core.requests import JsonSchema

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters")
IGNORED_KEYS = ("id", "tool_call_id", "type")


class CallReader:
    def __init__(
        self, cursor: Cursor, deltas: DeltaBuilder, format: CallFormat, tools: Mapping[str, JsonSchema]
    ) -> None:
        self.cut_short = False  # the reply hit a limit, so an unfinished call is not the model's mistake
        self._cursor = cursor
        self._deltas = deltas
        self._format = format
        self._tools = tools
        self._patterns = format.calls + format.also

    def at_call(self) -> Reading[bool]:
        """Returns whether calls may begin here, with an opener or as a bare object."""
        bare = not self._format.before and "$object" in self._patterns
        return bool((yield from self._cursor.peek(self._format.openers | ({"{"} if bare else set()))))

    def calls(self) -> Reading[None]:
        """Reads a run of calls. Whatever does not parse goes out as text."""
        start = self._cursor.position
        marked = is_tag((yield from self._cursor.peek(self._format.openers)))
        try:
            if marked:
                self._deltas.begin_call()
            yield from match(self._cursor, self._format.before + GAP)
            while True:
                yield from self._read_call()
                start = self._cursor.position
                if not (yield from self._take_separator()):
                    break
                self._deltas.begin_call()
        except Mismatch:
            if self.cut_short and self._deltas.end_call():
                self._cursor.drop_rest()
            else:
                text = self._cursor.since(start) or self._cursor.advance(1)
                self._deltas.reject_call(text, warn=marked and not self.cut_short)
        else:
            yield from self._skip_closers(self._format.after, "]")

    def _take_separator(self) -> Reading[bool]:
        """Takes the separator before another call and returns True, or takes nothing if no call follows."""
        start = self._cursor.position
        yield from attempt(self._cursor, GAP + self._format.between)
        yield from self._cursor.skip_space()
        slots = {"$name": list(self._tools), "$object": ["{"]}
        beginnings = [text for step in map(first_step, self._patterns) for text in slots.get(step, [step])]
        if (yield from self._cursor.peek(beginnings)):
            return True
        self._cursor.rewind(start)
        return False

    def _read_call(self) -> Reading[None]:
        for pattern in self._patterns:
            is_object = "$object" in pattern
            head, tail = pattern.split("$object" if is_object else "$arguments")
            slots = yield from attempt(self._cursor, head + "\n{" if is_object else head, self._tools)
            if slots is not None:
                yield from self._read_call_object() if is_object else self._read_arguments(slots["name"], tail)
                self._deltas.end_call()
                return (yield from self._skip_closers(tail, "}"))
        raise Mismatch

    def _skip_closers(self, pattern: str, bracket: str) -> Reading[None]:
        """Skips what closes a call. A call with whole arguments stands, even if that is left out or repeated."""
        with suppress(Mismatch):
            yield from self._skip_extra_brackets(pattern, bracket)
            yield from match(self._cursor, pattern)
        yield from self._skip_extra_brackets(pattern, bracket)

    def _skip_extra_brackets(self, pattern: str, bracket: str) -> Reading[None]:
        yield from self._cursor.skip_space()
        while not pattern.lstrip(GAP).startswith(bracket) and (yield from self._cursor.take(bracket)):
            yield from self._cursor.skip_space()

    def _read_arguments(self, name: str, tail: str) -> Reading[None]:
        notation = self._format.arguments or JSON
        emit = self._deltas.arguments
        if isinstance(notation, Tags):
            self._deltas.name(name)
            yield from TagReader(self._cursor, emit, notation, tail, self._tools[name]).arguments()
        else:
            yield from match(self._cursor, GAP + notation.open)
            self._deltas.name(name)
            yield from LiteralReader(self._cursor, emit, notation.quote).members(notation.close)

    def _read_call_object(self) -> Reading[None]:
        """Reads a JSON object with the name and the arguments, from after its brace."""
        reader = LiteralReader(self._cursor, self._deltas.arguments)
        first = True
        has_name = has_arguments = False
        while not (has_name and has_arguments) and (yield from reader.more("}", first)):
            first = False
            key = yield from self._read_whole_value()
            yield from match(self._cursor, "\n:\n")
            if key in NAME_KEYS and not has_name:
                name = yield from self._read_whole_value()
                if name not in self._tools:
                    raise Mismatch
                self._deltas.name(name)
                has_name = True
            elif key in ARGUMENT_KEYS and not has_arguments:
                yield from self._read_object_arguments(reader)
                has_arguments = True
            elif key in IGNORED_KEYS:
                yield from self._read_whole_value()
            else:
                raise Mismatch
        if not has_name:
            raise Mismatch
        if has_arguments:
            yield from self._skip_rest_of_object(reader)
        else:
            self._deltas.arguments("{}")

    def _skip_rest_of_object(self, reader: LiteralReader) -> Reading[None]:
        """Skips the members after the name and the arguments. The model may even leave out the closing brace."""
        start = self._cursor.position
        try:
            while (yield from reader.more("}", first=False)):
                yield from self._read_whole_value()
                yield from match(self._cursor, "\n:\n")
                yield from self._read_whole_value()
        except Mismatch:
            if not self._cursor.exhausted:
                self._cursor.rewind(start)

    def _read_object_arguments(self, reader: LiteralReader) -> Reading[None]:
        if (yield from self._cursor.take("{")):
            return (yield from reader.members("}"))
        # Some models write null, or the object inside a string.
        text = yield from self._read_whole_value()
        arguments = "{}" if text in ("", "null") else to_json(text)
        if not arguments or not arguments.startswith("{"):
            raise Mismatch
        self._deltas.arguments(arguments.encode(errors="backslashreplace").decode())

    def _read_whole_value(self) -> Reading[str]:
        """Reads one value without emitting it. Returns the text of a string, or the JSON of any other value."""
        pieces: list[str] = []
        yield from LiteralReader(self._cursor, pieces.append).value()
        text = "".join(pieces)
        return str(json.loads(text)) if text.startswith('"') else text
