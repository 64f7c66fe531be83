"""Reads tool calls in any of the formats."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial

from llamaserve.chat.parsing.cursor import Cursor, Mismatch, Reading
from llamaserve.chat.parsing.deltas import DeltaBuilder
from llamaserve.chat.parsing.formats import JSON, CallFormat, Tags
from llamaserve.chat.parsing.literals import LiteralReader, to_json
from llamaserve.chat.parsing.patterns import GAP, attempt, first_step, is_tag, match
from llamaserve.chat.parsing.tags import TagReader
from llamaserve.chat.schemas.branches import argument_names, argument_types
from llamaserve.core.requests import JsonSchema

NAME_KEYS = ("name", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters")
IDLE_KEYS = ("id", "tool_call_id", "type")


class CallReader:
    def __init__(
        self, cursor: Cursor, deltas: DeltaBuilder, format: CallFormat, tools: Mapping[str, JsonSchema]
    ) -> None:
        self.cut_short = False  # the reply hit a limit, so an unfinished call is not the model's mistake
        self._cursor = cursor
        self._deltas = deltas
        self._format = format
        self._tools = tools
        self._types = cache(lambda name, key: argument_types(tools[name], key))
        self._spellings = format.calls + format.also

    def at_call(self) -> Reading[bool]:
        """Whether calls may begin here, with an opener or as a bare object."""
        bare = not self._format.before and "$object" in self._spellings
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
                yield from self._call()
                start = self._cursor.position
                if not (yield from self._another()):
                    break
                self._deltas.begin_call()
        except Mismatch:
            if self.cut_short and self._deltas.end_call():
                self._cursor.drop_rest()
            else:
                text = self._cursor.since(start) or self._cursor.advance(1)
                self._deltas.reject_call(text, warn=marked and not self.cut_short)
        else:
            yield from self._closers(self._format.after, "]")

    def _another(self) -> Reading[bool]:
        start = self._cursor.position
        yield from attempt(self._cursor, GAP + self._format.between)
        yield from self._cursor.skip_space()
        slots = {"$name": list(self._tools), "$object": ["{"]}
        beginnings = [text for step in map(first_step, self._spellings) for text in slots.get(step, [step])]
        if (yield from self._cursor.peek(beginnings)):
            return True
        self._cursor.rewind(start)
        return False

    def _call(self) -> Reading[None]:
        for spelling in self._spellings:
            is_object = "$object" in spelling
            head, tail = spelling.split("$object" if is_object else "$arguments")
            slots = yield from attempt(self._cursor, head + "\n{" if is_object else head, self._tools)
            if slots is not None:
                yield from self._object() if is_object else self._arguments(slots["name"], tail)
                self._deltas.end_call()
                return (yield from self._closers(tail, "}"))
        raise Mismatch

    def _closers(self, pattern: str, bracket: str) -> Reading[None]:
        """A call with whole arguments stands, even if the model leaves out or repeats what should follow them."""
        with suppress(Mismatch):
            yield from self._surplus(pattern, bracket)
            yield from match(self._cursor, pattern)
        yield from self._surplus(pattern, bracket)

    def _surplus(self, pattern: str, bracket: str) -> Reading[None]:
        yield from self._cursor.skip_space()
        while not pattern.lstrip(GAP).startswith(bracket) and (yield from self._cursor.take(bracket)):
            yield from self._cursor.skip_space()

    def _arguments(self, name: str, tail: str) -> Reading[None]:
        notation, emit = self._format.arguments or JSON, self._deltas.arguments
        if isinstance(notation, Tags):
            self._deltas.name(name)
            keys, types = argument_names(self._tools[name]), partial(self._types, name)
            yield from TagReader(self._cursor, emit, notation, tail, keys, types).arguments()
        else:
            yield from match(self._cursor, GAP + notation.open)
            self._deltas.name(name)
            yield from LiteralReader(self._cursor, emit, notation.quote).members(notation.close)

    def _object(self) -> Reading[None]:
        """A JSON object with the name and the arguments, from after its brace."""
        reader = LiteralReader(self._cursor, self._deltas.arguments)
        first, named, filled = True, False, False
        while not (named and filled) and (yield from reader.more("}", first)):
            first, key = False, (yield from self._whole_value())
            yield from match(self._cursor, "\n:\n")
            if key in NAME_KEYS and not named:
                name = yield from self._whole_value()
                if name not in self._tools:
                    raise Mismatch
                self._deltas.name(name)
                named = True
            elif key in ARGUMENT_KEYS and not filled:
                yield from self._object_arguments(reader)
                filled = True
            elif key in IDLE_KEYS:
                yield from self._whole_value()
            else:
                raise Mismatch
        if not named:
            raise Mismatch
        if filled:
            yield from self._rest_of_object(reader)
        else:
            self._deltas.arguments("{}")

    def _rest_of_object(self, reader: LiteralReader) -> Reading[None]:
        """It can't change the call, and the model may even leave out the brace."""
        start = self._cursor.position
        try:
            while (yield from reader.more("}", first=False)):
                yield from self._whole_value()
                yield from match(self._cursor, "\n:\n")
                yield from self._whole_value()
        except Mismatch:
            if not self._cursor.exhausted:
                self._cursor.rewind(start)

    def _object_arguments(self, reader: LiteralReader) -> Reading[None]:
        if (yield from self._cursor.take("{")):
            return (yield from reader.members("}"))
        # Some models write null, or the object inside a string.
        text = yield from self._whole_value()
        arguments = "{}" if text in ("", "null") else to_json(text)
        if not arguments or not arguments.startswith("{"):
            raise Mismatch
        self._deltas.arguments(arguments.encode(errors="backslashreplace").decode())

    def _whole_value(self) -> Reading[str]:
        """The text of a string, or the JSON of any other value."""
        pieces: list[str] = []
        yield from LiteralReader(self._cursor, pieces.append).value()
        text = "".join(pieces)
        return str(json.loads(text)) if text.startswith('"') else text
