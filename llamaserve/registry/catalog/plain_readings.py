"""Respells a value whose author plainly meant something else than YAML reads. `doubts` has the unclear ones."""

import re
from dataclasses import replace

from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.yaml_tree import Node

STOP_TEXTS = "stop", "sampling.dry_sequence_breakers"
DOTTED_THOUSANDS = r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
_THOUSANDS = "context", "max_tokens", "image_tokens", "thinking", "rope.original_context", "rope.base"
FRACTIONS = (
    "rope.factor",
    *(f"sampling.{key}" for key, field in Sampling.model_fields.items() if field.annotation is float),
)
# Markers that models write with their brackets.
_BRACKETED = re.compile(r"/[A-Z_]+|INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|THINK|\|\w+\|")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MARKER = r"<[^<>\s]+>"


def as_meant(key: str, node: Node) -> Node:
    if key in STOP_TEXTS:
        return replace(node, value=[_unescaped(text) for item in _stop_items(node) for text in _markers(item)])
    if key in ("aliases", "rpc"):
        return replace(node, value=[name for item in _items(node) for name in _names(item, is_alone=item is node)])
    return replace(node, value=_number(key, node.value)) if isinstance(node.value, str) else node


def lone_word(node: Node) -> str | None:
    """The word of `[WORD]`, which is a list to YAML and may be a text to its author."""
    match node.value:
        case [Node(value=str(word), style="")] if node.style == "[" and re.fullmatch(r"[/|]?\w+\|?", word):
            return word
    return None


def split_names(text: str) -> list[str]:
    return list(filter(None, map(str.strip, re.split("[,;]", text)))) or [text]


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node.value, list) else [node]


def _stop_items(node: Node) -> list[Node]:
    items = [node] if _BRACKETED.fullmatch(lone_word(node) or "") else _items(node)
    return [Node(f"[{word}]", item.origin) if (word := lone_word(item)) else item for item in items]


def _markers(item: Node) -> list[Node]:
    """`<|im_end|>, </s>` is two texts."""
    if isinstance(item.value, str) and not item.style and re.fullmatch(f"{_MARKER}(?:, *{_MARKER})+", item.value):
        return [Node(marker, item.origin) for marker in re.findall(_MARKER, item.value)]
    return [item]


def _unescaped(item: Node) -> Node:
    r"""A small letter after it may make a word, as in LaTeX's `\newpage`."""
    if not isinstance(item.value, str) or item.style not in ("", "'") or re.search(r"\\(?![nrt](?![a-z]))", item.value):
        return item
    return replace(item, value=re.sub(r"\\(.)", lambda escape: _ESCAPES[escape[1]], item.value))


def _names(item: Node, *, is_alone: bool) -> list[Node]:
    """Only quotes inside a list keep a comma in a name."""
    if not isinstance(item.value, str) or (item.style and not is_alone):
        return [item]
    return [replace(item, value=name) for name in split_names(item.value)]


def _number(key: str, text: str) -> str:
    typed = text.strip().lower()
    if key in _THOUSANDS and re.fullmatch(DOTTED_THOUSANDS, typed) and len(typed) < 20:
        return typed.replace(".", "")
    if key in FRACTIONS and re.fullmatch(r"-?[0-9]+,[0-9]+", typed):
        return typed.replace(",", ".")
    if key in ("idle_unload", "gpu_memory") and re.fullmatch(r"[0-9]+,[0-9]{1,2} ?[a-z]+", typed):
        return typed.replace(",", ".")
    if key == "idle_unload" and re.fullmatch(r"[0-9]+ ?h ?[0-9]{1,2}", typed):
        return f"{typed}m"
    return "on" if (key, typed) == ("thinking", "1") else text
