"""YAML as a tree of texts that know their lines.

No scalar gets a type here. YAML would read `1e6` as text, `off` as false and a model named `1.10` as 1.1;
the key that a value belongs to knows better.
"""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from yaml.composer import Composer
from yaml.resolver import BaseResolver

from llamaserve.core.errors import CatalogError

WINDOWS_PATH = "In double quotes a backslash starts an escape. Put a Windows path in single quotes, or write / for \\."
NULLS = ("", "~", "null", "Null", "NULL")
_MOST_VALUES, _MOST_DEPTH = 500_000, 32


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    origin: str  # the file and line; of the key, for a value that has one
    size: int = 1
    reused: bool = False  # through an anchor
    style: str = ""  # a text's quote, | or >; [ for a list or a mapping in brackets
    is_folded: bool = False  # typed on several lines
    dropped: str = ""  # the comment after a text, or what was typed for an empty value or item

    def error(self, message: str) -> CatalogError:
        return CatalogError(f"{self.origin}: {message}")

    def mapping(self, what: str, example: str) -> "dict[str, Node]":
        if not isinstance(self.value, dict | None):
            raise self.error(f"{what} takes keys and values, such as `{example}`, indented under it.")
        return self.value or {}


def read_yaml(data: bytes, path: Path) -> Node:
    try:
        text = data.decode(json.detect_encoding(data))  # YAML and JSON tell their encodings apart in the same way
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CatalogError(f"{path}:{line}: This line is not valid {error.encoding}. Save the file as UTF-8.") from None
    lines = re.split("\r\r?\n|[\n\r\x85\u2028\u2029]", text.lstrip("\ufeff").rstrip("\x1a\0"))
    lines = [_checked(line, f"{path}:{number}") for number, line in enumerate(lines, 1)]
    try:
        return _Reader(lines, path).document()
    except yaml.MarkedYAMLError as error:
        raise _explain(error, lines, path) from None


def _checked(line: str, origin: str) -> str:
    if stray := yaml.reader.Reader.NON_PRINTABLE.search(line):
        raise CatalogError(f"{origin}: Remove the control character {stray[0]!r}; a catalog is a text file.")
    if stray := re.match(r"[ -]*+(?:[\w.-]++:)? *+[^\S \t]", line):
        raise CatalogError(f"{origin}: This line has a special space, {stray[0][-1]!r}. Type plain spaces.")
    return "" if re.fullmatch(r"```\w*", line) else line  # the fence of a block pasted from a page


def _explain(error: yaml.MarkedYAMLError, lines: list[str], path: Path) -> CatalogError:
    problem, context = error.problem or "", error.context or ""
    # What was left open is noticed only further down.
    left_open = "flow" in context or "simple key" in context or "end of stream" in problem
    mark = error.context_mark if left_open else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "escape" in problem or "hex" in problem:
        cause = WINDOWS_PATH
    elif "undefined alias" in problem:
        cause = f"No anchor &{problem.split()[-1][1:-1]} comes before this line. If it is text, put it in quotes."
    elif "\t" in lines[number]:
        cause = "This line has a tab, which YAML does not allow. Indent with spaces."
    elif left_open:
        cause = f"This is not valid YAML: {problem}. Check for a missing colon, quote or bracket."
    else:
        cause = f"This is not valid YAML: {problem}. Check the indent, and put text that has : or # in quotes."
    return CatalogError(f"{path}:{number + 1}: {cause}")


class _Reader(Composer, BaseResolver):
    """libyaml parses, since it takes a tab after a colon. Python composes, since libyaml would overflow the stack."""

    def __init__(self, lines: list[str], path: Path) -> None:
        Composer.__init__(self)
        BaseResolver.__init__(self)
        parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)("\n".join(lines))
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._lines, self._path, self._origin = lines, path, f"{path}:1"
        self._converted: dict[yaml.Node, Node] = {}
        self._values = self._depth = 0

    def document(self) -> Node:
        self.check_node()  # skips the start of the stream
        try:
            documents = [node for node in map(self._convert, iter(self.get_node, None)) if node.value]
        except RecursionError:
            raise CatalogError(f"{self._origin}: This is nested more than any key needs.") from None
        if len(documents) > 1:
            raise documents[1].error("A second document starts here. Remove the `---` above it.")
        return documents[0] if documents else Node(None, f"{self._path}:1")

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        self._origin = f"{self._path}:{event.start_mark.line + 1}"
        self._count(1, self._origin)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, and PyYAML does not
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise RecursionError  # as an anchor that holds itself does
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _convert(self, source: yaml.Node) -> Node:
        if node := self._converted.get(source):
            node.reused = True
            self._count(node.size, node.origin)
            return replace(node, reused=False)
        node = Node(source.value, f"{self._path}:{source.start_mark.line + 1}")
        if isinstance(source, yaml.ScalarNode):
            node.style, node.dropped = source.style or "", self._dropped(source)
            node.is_folded = source.start_mark.line != source.end_mark.line
        elif isinstance(source, yaml.CollectionNode) and source.flow_style:
            node.style = "["
        if not source.tag.startswith("tag:yaml.org,2002:"):
            raise node.error("YAML reads a word that starts with ! as a tag. Put the text in quotes.")
        if isinstance(source, yaml.SequenceNode):
            node.value = [self._convert(item) for item in source.value if not self._is_null(item, ("",))]
            node.size += sum(item.size for item in node.value)
            empty = (self._dropped(item) for item in source.value if self._is_null(item, ("",)))
            node.dropped = next(filter(None, empty), "")
        elif isinstance(source, yaml.MappingNode):
            own = self._keys(source)
            node.size += sum(value.size for value in own.values())
            node.value = _merged(own.pop("<<", None)) | own
        self._converted[source] = node
        return node

    def _keys(self, mapping: yaml.MappingNode) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key_source, source in mapping.value:
            key = self._convert(key_source)
            if not isinstance(key.value, str):
                raise key.error("A key must be plain text. If this is a value that starts with [ or {, quote it.")
            if key.value in own:
                raise key.error(f"Duplicate key {key.value!r}: it is also at {own[key.value].origin}. Keep one.")
            own[key.value] = value = self._convert(source)
            value.origin = key.origin
            if self._is_null(source, NULLS):
                value.value, value.dropped = None, source.value or value.dropped
        return own

    def _dropped(self, source: yaml.Node) -> str:
        mark = source.end_mark if source.value else source.start_mark
        rest = self._lines[min(mark.line, len(self._lines) - 1)][mark.column : mark.column + 200].strip()
        return rest if rest.startswith(("#", "&")) else ""

    def _count(self, values: int, origin: str) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise CatalogError(f"{origin}: A catalog can hold {_MOST_VALUES} values, counting each use of an anchor.")

    def _is_null(self, source: yaml.Node, spellings: tuple[str, ...]) -> bool:
        if not isinstance(source, yaml.ScalarNode) or source.style:
            return False
        number = min(source.start_mark.line, len(self._lines) - 1)
        if not source.value and re.match(r"\s*(stop:|-)\s+#{2,}", self._lines[number][:200]):
            raise CatalogError(f"{self._path}:{number + 1}: A # starts a comment. Put this text in quotes.")
        return source.value in spellings


def _merged(sources: Node | None) -> dict[str, Node]:
    """The keys that `<<: *anchor` brings in. Of several anchors, the first wins."""
    merged: dict[str, Node] = {}
    if sources:
        for source in reversed(sources.value if isinstance(sources.value, list) else [sources]):
            merged |= source.mapping("The anchor after `<<`", "context: 8k")
    return merged
