"""Warns of values that can be read in two ways. Each warning says how it is read, and how to write either meaning."""

import json
import re
from collections.abc import Collection, Iterator

from llamaserve.core.events import Notice
from llamaserve.core.model.spec import FIELD_TYPES, IN_TOKENS
from llamaserve.registry.catalog.entry import flatten
from llamaserve.registry.catalog.values import DOTTED_THOUSANDS, STOP_KEYS, bracketed_word, is_free_text, split_items
from llamaserve.registry.catalog.yaml_tree import Node

_SHORT_CONTEXT = 128  # up to here, the number is more likely one of the usual sizes without its k


def lint_entry(entry: Node, name: str, inherited: Collection[str] = ()) -> Iterator[Notice]:
    """Yields the warnings for an entry that was read without an error. `inherited` has the keys of `defaults`."""
    for spelling, key, node in flatten(entry, name):
        if node.style == "null" and key in inherited:
            messages = ["is null, so `defaults` still applies. To undo that, write a value, such as `none` or `[]`."]
        elif key in (*STOP_KEYS, "aliases") or is_free_text(key):
            messages = list(_lint_texts(key, node))
        else:
            messages = list(_lint_number(key, node))
        yield from (Notice("catalog_value", f"{node.origin}: `{spelling}` {message}") for message in messages)


def _lint_texts(key: str, node: Node) -> Iterator[str]:
    """Yields the warnings for a key that takes a text or a list of texts."""
    items = node.as_list() if is_free_text(key) else split_items(key, node)
    word = bracketed_word(node)
    if key in STOP_KEYS and word and items[0].value == word:
        yield f'is read as "{word:.80}", without brackets. Write "[{word:.80}]" to keep them, or ["{word:.80}"] if not.'
    if isinstance(node.value, str) and not node.style and len(items) == 1:
        text = str(items[0].value)
        parts = [part.strip(" ") for part in re.split(",|(?<=>) (?=<)", text) if part.strip(" ")]
        if text.lower() in ("none", "off", "false"):
            nothing = '""' if is_free_text(key) else "[]"
            yield f'is read as the text "{text}". Write {nothing} for none, or "{text}" for the text.'
        elif key in STOP_KEYS and len(parts) > 1:
            listed = ", ".join(map(_quote, parts[:8]))
            yield f"is read as one text. Write [{listed}] for several, or {_quote(text)} for one."
    for item in node.value if isinstance(node.value, list) else [node]:
        # "# note" is surely a comment, except in the middle of a system prompt.
        if re.match("#" if key == "system" and item.value else r"#\S", item.comment):
            whole = _quote(f"{item.value or ''} {item.comment}".lstrip())
            other = f", or else {_quote(item.value)}" if isinstance(item.value, str) else ""
            yield f"ends before the #, which starts a comment. Write {whole} to keep it all{other}."
    for item in items:
        text = str(item.value)
        if item.style in ("", "'") and re.search(r"\\(?:[nrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})", text):
            escaped = _quote(text).replace("\\\\", "\\")
            yield f"keeps its backslash as a character. Write {escaped} for an escape, or {_quote(text)} if not."
        if not is_free_text(key) and item.style != '"' and re.search("[\xa0\xad\u200b\u2060\u202f\ufeff]", text):
            yield f"has an invisible character. Type it again, or write {json.dumps(text[:80])} to keep it."


def _lint_number(key: str, node: Node) -> Iterator[str]:
    text = node.value.strip() if isinstance(node.value, str) else ""
    dotted = re.fullmatch(rf"({DOTTED_THOUSANDS}) ?(|s|ms|[km]i?b?)", text, re.IGNORECASE)
    # Elsewhere the dot is plainly a decimal point, or, in a count of tokens, plainly marks thousands.
    if dotted and (key == "idle_unload" or (int in FIELD_TYPES[key] and IN_TOKENS not in FIELD_TYPES[key])):
        small = f"{float(dotted[1]):g}{dotted[2]}"
        yield f"is read as {small}. Write {text.replace('.', '')} if the dot marks thousands, or else {small}."
    if key.startswith("sampling.") and float in FIELD_TYPES[key] and re.fullmatch("0[1-9][0-9]{0,3}", text):
        yield f"is read as {int(text)}. Write 0.{text[1:]} if the dot is missing, or else {int(text)}."
    if key == "context" and not node.style and re.fullmatch("[1-9][0-9]{0,2}", text) and int(text) <= _SHORT_CONTEXT:
        yield f'is only {text} tokens. Write {text}k for {int(text) * 1024}, or "{text}" if it is right.'


def _quote(text: str) -> str:
    """Returns the text in YAML's double quotes, without its middle if it is long."""
    return json.dumps(text if len(text) <= 80 else f"{text[:40]}...{text[-37:]}", ensure_ascii=False)
