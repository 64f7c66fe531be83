"""YAML as a tree of texts that know their lines.

No scalar gets a type here. YAML would read `1e6` as text, `off` as false and a model named `1.10` as 1.1;
the key that a value belongs to knows better.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from llamaserve.core.errors import CatalogError

WINDOWS_PATH = "In double quotes a backslash starts an escape. Put a Windows path in single quotes, or write / for \\."
_NULLS = ("", "~", "null", "Null", "NULL")
_DEEPEST = 16
_MOST_VALUES = 500_000


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    origin: str  # the file and line; of the key, for a value that has one
    size: int = 1
    reused: bool = False  # through an anchor

    def error(self, message: str) -> CatalogError:
        return CatalogError(f"{self.origin}: {message}")

    def mapping(self, what: str, example: str) -> "dict[str, Node]":
        if not isinstance(self.value, dict | None):
            raise self.error(f"{what} takes keys and values, such as `{example}`, indented under it.")
        return self.value or {}


def read_yaml(data: bytes, path: Path) -> Node:
    text = _decode(data, path)
    try:
        return _Reader(text, path).document()
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text.split("\n"), path) from None


def _decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CatalogError(f"{path}:{line}: This line is not valid {encoding}. Save the file as UTF-8.") from None
    text = re.sub("\r\r?\n|[\r\x85\u2028\u2029]", "\n", text.lstrip("\ufeff").rstrip("\x1a\0"))
    if stray := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise CatalogError(f"{path}:{line}: Remove the control character {stray[0]!r}; a catalog is a text file.")
    if stray := re.search(r"^[ -]*+(?:[\w.-]++:)? *+[^\S \t\n]", text, re.MULTILINE):
        line = text.count("\n", 0, stray.start()) + 1
        raise CatalogError(f"{path}:{line}: This line has a special space, {stray[0][-1]!r}. Type plain spaces.")
    return re.sub(r"^```\w*$", "", text, flags=re.MULTILINE)  # the fence of a block pasted from a page


def _explain(error: yaml.MarkedYAMLError, lines: list[str], path: Path) -> CatalogError:
    problem, context = error.problem or "", error.context or ""
    # What was left open is noticed only further down.
    left_open = "flow" in context or "simple key" in context or "end of stream" in problem
    mark = error.context_mark if left_open else error.problem_mark
    number = min(mark.line if mark else 0, len(lines) - 1)
    if "escape" in problem or "hex" in problem:
        cause = WINDOWS_PATH
    elif "\t" in lines[number]:
        cause = "This line has a tab, which YAML does not allow. Indent with spaces."
    elif left_open:
        cause = f"This is not valid YAML: {problem}. Check for a missing colon, quote or bracket."
    else:
        cause = f"This is not valid YAML: {problem}. Check the indent, and put text that has : or # in quotes."
    return CatalogError(f"{path}:{number + 1}: {cause}")


class _Reader:
    def __init__(self, text: str, path: Path) -> None:
        self._events = iter(yaml.parse(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)))
        self._lines = text.split("\n")
        self._path = path
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = [node for event in starts if (node := self._node(event, 0)).value]
        if len(documents) > 1:
            raise documents[1].error("A second document starts here. Remove the `---` above it.")
        return documents[0] if documents else Node(None, f"{self._path}:1")

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node(None, f"{self._path}:{event.start_mark.line + 1}")
        self._count(1, node)
        if depth > _DEEPEST:
            raise node.error(f"This is nested more than {_DEEPEST} deep, which no key needs.")
        if isinstance(event, yaml.AliasEvent):
            return self._follow(event.anchor or "", node)
        if (tag := getattr(event, "tag", None)) and not tag.startswith("tag:yaml.org,2002:"):
            raise node.error("YAML reads a word that starts with ! as a tag. Put the text in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            node.value = event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            self._fill_list(node, depth)
        else:
            self._fill_mapping(node, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _follow(self, anchor: str, use: Node) -> Node:
        if not (node := self._anchors.get(anchor)):
            raise use.error(f"No anchor &{anchor} comes before this line. If *{anchor} is text, put it in quotes.")
        self._count(node.size, use)
        node.reused = True
        return Node(node.value, use.origin, node.size)

    def _count(self, values: int, place: Node) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise place.error(f"A catalog can hold {_MOST_VALUES} values, counting each use of an anchor in full.")

    def _fill_list(self, node: Node, depth: int) -> None:
        node.value = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._node(event, depth + 1)
            node.size += item.size
            if not self._is_blank(event):
                node.value.append(item)

    def _fill_mapping(self, node: Node, depth: int) -> None:
        own: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth + 1)
            if not isinstance(key.value, str):
                raise key.error("A key must be plain text. If this is a value that starts with [ or {, quote it.")
            if key.value in own:
                raise key.error(f"Duplicate key {key.value!r}: it is also at {own[key.value].origin}. Keep one.")
            own[key.value] = value = self._node(event := next(self._events), depth + 1)
            value.origin = key.origin
            node.size += value.size
            if self._is_blank(event) or (_is_plain(event) and value.value in _NULLS):
                value.value = None
        node.value = _merged(own.pop("<<", None)) | own

    def _is_blank(self, event: yaml.Event) -> bool:
        if not (isinstance(event, yaml.ScalarEvent) and _is_plain(event) and event.start_mark) or event.value:
            return False
        number = min(event.start_mark.line, len(self._lines) - 1)
        if re.match(r"\s*(stop:|-)\s+#{2,}", self._lines[number][:200]):
            raise CatalogError(f"{self._path}:{number + 1}: A # starts a comment. Put this text in quotes.")
        return True


def _is_plain(event: yaml.Event) -> bool:
    return isinstance(event, yaml.ScalarEvent) and not event.style


def _merged(sources: Node | None) -> dict[str, Node]:
    """The keys that `<<: *anchor` brings in. Of several anchors, the first wins."""
    merged: dict[str, Node] = {}
    if sources:
        for source in reversed(sources.value if isinstance(sources.value, list) else [sources]):
            merged |= source.mapping("The anchor after `<<`", "context: 8k")
    return merged
