"""Loads YAML as a tree of texts that know their lines.

No scalar gets a type here. YAML would read `1e6` as text, `off` as false and a model named `1.10` as 1.1;
the key that a value belongs to knows better.
"""

import re
from dataclasses import dataclass, replace

import yaml
from yaml.composer import Composer

from llamaserve.core.errors import CatalogError

WINDOWS_PATH = "In double quotes a backslash starts an escape. Put a Windows path in single quotes, or write / for \\."
# Chosen by hand, far above any real catalog. They stop anchors that multiply or that hold themselves.
_MAX_VALUES = 200_000
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    origin: str  # the file and line; for the value of a key, the key's line
    style: str = ""  # a text's quote, | or >; "[" for a list in brackets; "null" for that word or ~
    comment: str = ""  # the comment that follows a text, with its #

    def error(self, message: str) -> CatalogError:
        return CatalogError(f"{self.origin}: {message}")

    def as_text(self, what: str) -> str:
        if not isinstance(self.value, str | None):
            raise self.error(f"{what} takes one value here. If this is text, put it in quotes.")
        return self.value or ""

    def as_list(self) -> "list[Node]":
        """Returns the items that are not empty. A single value counts as a list of one."""
        items = self.value if isinstance(self.value, list) else [self]
        return [item for item in items if item.value is not None]

    def as_mapping(self, what: str, example: str) -> "dict[str, Node]":
        if not isinstance(self.value, dict | None):
            raise self.error(f"{what} takes keys and values, such as `{example}`, indented under it.")
        return self.value or {}


class YamlLoader(Composer, yaml.CBaseLoader):
    """Parses with libyaml, which takes a tab after a colon, and composes in Python, where deep nesting can't crash."""

    def __init__(self, text: str, source: str, *, show_lines: bool = True) -> None:
        yaml.CBaseLoader.__init__(self, text.encode(errors="replace"))
        Composer.__init__(self)
        self._lines = [*re.split("\r\n|[\n\r\x85\u2028\u2029]", text), ""]
        self._source = source
        self._show_lines = show_lines
        self._n_values = 0

    def load(self) -> Node:
        """Returns the one document of the text, or raises a CatalogError that names the line."""
        self._check_characters()
        try:
            self.check_node()  # skips the start of the stream
            documents = [self._convert(document, 0) for document in iter(self.get_node, None)]
        except RecursionError:
            raise self._error(0, "This is nested more than any key needs.") from None
        except yaml.MarkedYAMLError as error:
            raise self._explain(error) from None
        documents = [document for document in documents if document.value]
        if len(documents) > 1:
            raise documents[1].error("A second document starts here. Remove the `---` above it.")
        return documents[0] if documents else Node(None, self._origin(0))

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Lets an anchor's name be used again, which YAML allows and PyYAML does not."""
        event = self.peek_event()
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent) and event.anchor:
            self.anchors.pop(event.anchor, None)
        return super().compose_node(parent, index)

    def _convert(self, source: yaml.Node, depth: int) -> Node:
        line = source.start_mark.line
        self._n_values += 1
        if self._n_values > _MAX_VALUES:
            raise self._error(line, f"A catalog can hold {_MAX_VALUES} values, counting each use of an anchor.")
        if depth > _MAX_DEPTH:
            raise RecursionError
        if not source.tag.startswith("tag:yaml.org,2002:"):
            raise self._error(line, "YAML reads a word that starts with ! as a tag. Put the text in quotes.")
        if isinstance(source, yaml.SequenceNode):
            items = [self._convert(item, depth + 1) for item in source.value]
            return Node(items, self._origin(line), "[" if source.flow_style else "")
        if not isinstance(source, yaml.ScalarNode):
            return Node(self._convert_mapping(source, depth + 1), self._origin(line))
        if source.style:
            return Node(source.value, self._origin(line), source.style)
        end = source.end_mark
        rest = self._lines[end.line][end.column : end.column + 200].strip()
        if not source.value and re.match(r"\s*(stop:|-)\s+##", self._lines[line][:200]):
            raise self._error(line, "A # starts a comment. Put this text in quotes.")
        return Node(source.value or None, self._origin(line), comment=rest if rest.startswith("#") else "")

    def _convert_mapping(self, mapping: yaml.Node, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key_source, value_source in mapping.value:
            key = self._convert(key_source, depth)
            if not isinstance(key.value, str):
                raise key.error("A key must be plain text. If this is a value that starts with [ or {, quote it.")
            if key.value in own:
                raise key.error(f"Duplicate key {key.value!r}: it is also at {own[key.value].origin}. Keep one.")
            value = replace(self._convert(value_source, depth), origin=key.origin)
            is_null = not value.style and value.value in ("~", "null", "Null", "NULL")
            own[key.value] = Node(None, key.origin, "null") if is_null else value
        merged: dict[str, Node] = {}
        for anchor in reversed(own.pop("<<", Node(None, "")).as_list()):  # the first anchor wins
            merged |= anchor.as_mapping("The anchor after `<<`", "context: 8k")
        return merged | own

    def _check_characters(self) -> None:
        """Refuses control characters, and special spaces, which YAML would take as part of a key or a value."""
        for number, line in enumerate(self._lines):
            if stray := yaml.reader.Reader.NON_PRINTABLE.search(line):
                raise self._error(number, f"Remove the control character {stray[0]!r}; a catalog is a text file.")
            if stray := re.match(r"[ -]*+(?:[\w.-]++:)? *+[^\S \t]", line):
                raise self._error(number, f"This line has a special space, {stray[0][-1]!r}. Type plain spaces.")

    def _explain(self, error: yaml.MarkedYAMLError) -> CatalogError:
        """Turns a syntax error into a message that names its likely cause."""
        problem, context = error.problem or "", error.context or ""
        # The parser notices an open quote or bracket only further down, so the line where it opened is shown.
        is_left_open = "flow" in context or "simple key" in context or "end of stream" in problem
        mark = error.context_mark if is_left_open else error.problem_mark
        line = mark.line if mark else 0
        if "escape" in problem or "hex" in problem:
            cause = WINDOWS_PATH
        elif "undefined alias" in problem:
            cause = f"No anchor &{problem.split()[-1][1:-1]} comes before this line. If it is text, put it in quotes."
        elif "\t" in self._lines[line]:
            cause = "This line has a tab, which YAML does not allow. Indent with spaces."
        elif self._lines[line].startswith("```"):
            cause = "This is the fence of a Markdown block. Remove the lines that start with ```."
        elif is_left_open:
            cause = f"This is not valid YAML: {problem}. Check for a missing colon, quote or bracket."
        else:
            cause = f"This is not valid YAML: {problem}. Check the indent, and put text that has : or # in quotes."
        return self._error(line, cause)

    def _origin(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._show_lines else self._source

    def _error(self, line: int, message: str) -> CatalogError:
        return CatalogError(f"{self._origin(line)}: {message}")
