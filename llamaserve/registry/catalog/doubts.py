"""Finds values that can be read in two ways. Each warning says how it is read, and how to spell either meaning."""

import json
import re
from collections.abc import Collection, Iterator

from llamaserve.core.events import Notice
from llamaserve.registry.catalog.entry import PREFIXES, SYNONYMS, flatten
from llamaserve.registry.catalog.plain_readings import DOTTED_THOUSANDS, FRACTIONS, STOP_TEXTS, as_meant, lone_word
from llamaserve.registry.catalog.yaml_tree import NULLS, Node

_TEXTS = *STOP_TEXTS, "aliases", "system"
_LAST_TOKENS = "sampling.repeat_last_n", "sampling.dry_penalty_last_n"
_NO_LIMIT = {"context": "auto", "max_tokens": "none", "idle_unload": "never", "system": '""', "gpu_memory": "auto"}
_SHORT_CONTEXT = 128
_LONGEST_SHOWN = 80


def doubts_in(entry: Node, name: str, inherited: Collection[str] = ()) -> Iterator[Notice]:
    """For an entry that was read without an error. `inherited` has the keys that `defaults` sets."""
    for spelling, node in flatten(entry, name):
        for place, doubt in _doubts(SYNONYMS.get(spelling, spelling), node, inherited):
            yield doubt_at(place.origin, f"`{spelling}` {doubt}")


def doubt_at(origin: str, message: str) -> Notice:
    return Notice("catalog_value", f"{origin}: {message}")


def _doubts(key: str, node: Node, inherited: Collection[str]) -> Iterator[tuple[Node, str]]:
    if node.value is None:
        yield from ((node, doubt) for doubt in _of_nothing(key, node, inherited))
    elif key == "template_vars":
        yield from _of_variables(node)
    elif key in PREFIXES:
        doubt = _of_text(key, node)
        if doubt:
            yield node, doubt
    elif key in _TEXTS:
        meant = as_meant(key, node)
        items = meant.value if isinstance(meant.value, list) else [meant]
        yield from ((node, doubt) for doubt in _of_list(key, node, items))
        yield from ((item, doubt) for item in items if (doubt := _of_text(key, item)))
    elif isinstance(node.value, str) and (doubt := _of_number(key, node.value.strip(), is_quoted=bool(node.style))):
        yield node, doubt


def _of_nothing(key: str, node: Node, inherited: Collection[str]) -> Iterator[str]:
    if node.dropped in NULLS:
        if node.dropped and key in inherited:
            own = _NO_LIMIT.get(key) or ("[]" if key in (*_TEXTS, "adapters", "rpc") else None)
            fix = f"write `{own}`" if own else "write the value"
            yield f"is `{node.dropped}`, so `defaults` still applies. To undo that, {fix}; or else remove the line."
    elif key in _TEXTS and not node.dropped.startswith("# "):
        what = "a comment" if node.dropped.startswith("#") else "an anchor"
        yield f"is empty, since YAML reads this as {what}. If it is text, write {_quoted(node.dropped)}."


def _of_list(key: str, node: Node, items: list[Node]) -> Iterator[str]:
    if key in STOP_TEXTS and (word := lone_word(node)) and items[0].value == word:
        marker, listed = _quoted(f"[{word}]"), f"[{_quoted(word)}]"
        yield f"is read as {_quoted(word)}, without brackets. Write {marker} to keep them, or {listed} if it is right."
    if isinstance(node.value, list) and re.match(r"#\S|&", node.dropped):
        yield f"has an item that YAML reads as empty. If it is text, write {_quoted(node.dropped)}."
    if not isinstance(text := node.value, str) or len(items) > 1:
        return
    if not node.style and text.lower() in ("none", "off", "false"):
        nothing = '""' if key == "system" else "[]"
        yield f"is read as the text {_quoted(text)}. Write {nothing} for none, or {_quoted(text)} for the text."
    elif key in STOP_TEXTS and node.style and re.fullmatch(r"\[(['\"]).*\1\]", text):
        yield f"is read as one text, brackets and all. For a list, write {text[:_LONGEST_SHOWN]} with no quotes around."
    elif key != "system" and not node.style and not node.is_folded:
        parts = re.split(r"\s" if key == "aliases" else r",|(?<=>) (?=<)", str(items[0].value))
        if len(parts := [part.strip(" ") for part in parts if part.strip(" ")]) > 1:
            listed = ", ".join(map(_quoted, parts[:8]))
            yield f"is read as one text. Write [{listed}] for several, or {_quoted(str(items[0].value))} for one."


def _of_text(key: str, node: Node) -> str | None:
    text = str(node.value)
    if not node.style and re.match("#" if key == "system" else r"#\S", node.dropped):
        whole = _quoted(f"{text} {node.dropped}")
        return f"ends before the #, which starts a comment. Write {whole} to keep it all, or {_quoted(text)}."
    if node.style in ("", "'") and re.search(r"\\(?:[nrt]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})", text):
        escapes = _quoted(text).replace("\\\\", "\\")
        return f"keeps its backslash as a character. Write {escapes} for an escape, or {_quoted(text)} if it is right."
    if key not in (*STOP_TEXTS, "aliases"):
        return None
    if node.is_folded and node.style in ("", "'"):
        return f'joins its lines into {_quoted(text)}. Start each item with "- " at one indent, or write it as shown.'
    if node.style in ("|", ">") and "\n" in text:
        lines = ", ".join(map(_quoted, text.splitlines()[:8]))
        return f"is one text with its line breaks. Write [{lines}] without them, or {_quoted(text)} if it is right."
    if node.style != '"' and re.search("[\xa0\xad\u200b\u2060\u202f\ufeff]", text):
        return f"has an invisible character. Type it again, or write {json.dumps(text[:_LONGEST_SHOWN])} to keep it."
    return None


def _of_number(key: str, text: str, *, is_quoted: bool) -> str | None:
    dotted = re.fullmatch(f"({DOTTED_THOUSANDS}) ?(|s|ms|[km]i?b?)", text, re.IGNORECASE)
    if dotted and key in ("idle_unload", "gpu_memory", *_LAST_TOKENS):
        small, large = f"{float(dotted[1]):g}{dotted[2]}", dotted[1].replace(".", "") + dotted[2]
        return f"is read as {small}. Write {large} if the dot marks thousands, or else {small}."
    if key in FRACTIONS and re.fullmatch("0[1-9][0-9]{0,3}", text):
        return f"is read as {int(text)}. Write 0.{text[1:]} if the dot is missing, or else {int(text)}."
    if key == "context" and not is_quoted and re.fullmatch("[1-9][0-9]{0,2}", text) and int(text) <= _SHORT_CONTEXT:
        return f'is only {text} tokens. Write {text}k for {int(text) * 1024}, or "{text}" if it is right.'
    return None


def _of_variables(node: Node) -> Iterator[tuple[Node, str]]:
    for name, item in node.value.items() if isinstance(node.value, dict) else ():
        text = item.value
        if text is None and node.style == "[" and not item.dropped:
            yield item, f"has an empty variable {_quoted(name)}. If a comma cut the text before it, put that in quotes."
        elif not isinstance(text, str):
            yield from _of_variables(item)
        elif not item.style and re.fullmatch(r"(?:0|[1-9][0-9]{0,8})\.[0-9]+0", text):
            yield item, f'reads {text} as the number {float(text)}. Write "{text}" for text, or else {float(text)}.'
        elif not item.style and text == "None":
            yield item, 'reads None as text, which a template takes for true. Write null, or "None" if it is right.'
        elif doubt := _of_text("template_vars", item):
            yield item, doubt


def _quoted(text: str) -> str:
    """In YAML's double quotes."""
    return json.dumps(text if len(text) <= _LONGEST_SHOWN else f"{text[:40]}...{text[-37:]}", ensure_ascii=False)
