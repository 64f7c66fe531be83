"""Turns what people type for a key into the value that they mean, which pydantic then checks.

A value is read by the type of its field, so only a key with rules of its own is named here.
"""

import math
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llamaserve.core.model.spec import FIELD_TYPES, IN_BYTES, IN_SECONDS, IN_TOKENS, TEMPLATE_NAMES
from llamaserve.core.units import parse_count, parse_duration, parse_size
from llamaserve.registry.catalog.names import MAX_NAME_LENGTH, did_you_mean, suggest_key
from llamaserve.registry.catalog.yaml_tree import WINDOWS_PATH, Node
from llamaserve.registry.repo import RepoRef, canonical_repo

STOP_KEYS = "stop", "sampling.dry_sequence_breakers"
DOTTED_THOUSANDS = r"[1-9][0-9]{0,2}(?:\.[0-9]{3})+"
_ADAPTER_KEYS = "path", "hf", "scale"
_YES = "on", "yes", "true"
_NO = "off", "no", "false", "none"
# The words that a key takes beside those of its type, and what each means.
_WORDS: dict[str, dict[str, str | None]] = {
    "max_tokens": dict.fromkeys(("-1", "never", *_NO)),
    "idle_unload": dict.fromkeys(("-1", "never", *_NO)),
    "image_tokens": dict.fromkeys(("-1", "auto")),
    "gpu_memory": {"auto": None},
    "gpu_layers": {"-1": "all"},
    "thinking": dict.fromkeys((*_YES, "1"), "on") | dict.fromkeys((*_NO, "0"), "off") | {"auto": None},
    "speculation": dict.fromkeys(_YES, "auto") | dict.fromkeys(_NO, "off"),
    "expert_cache": dict.fromkeys(_YES, "auto") | dict.fromkeys((*_NO, "0"), "off"),
    "projector": dict.fromkeys(_YES, "auto") | dict.fromkeys(_NO, "none"),
    "draft": dict.fromkeys(_YES, "auto") | dict.fromkeys(_NO, "none"),
    "rope.scaling": dict.fromkeys(_NO, "none"),
    "template": {name: name for name in TEMPLATE_NAMES},
}
# Markers that models write with their brackets, such as [INST].
_BRACKETED_MARKER = r"/[A-Z_]+|INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|THINK|\|\w+\|"
_MAX_VALUE_LENGTH = 4096  # Linux's limit for a path


def is_free_text(key: str) -> bool:
    """Returns whether the key takes one text of any kind, which is kept as it was typed."""
    types = FIELD_TYPES[key]
    return str in types and key != "hf" and not any(other in types for other in (Path, tuple, dict))


def has_value(key: str, node: Node) -> bool:
    """Returns whether the node sets the key. An empty text does so only where it can mean something."""
    return node.value is not None and (node.value != "" or is_free_text(key) or key in STOP_KEYS)


def read_value(key: str, node: Node, folder: Path) -> object:
    """Returns what the node means for the key, with paths relative to `folder`. Raises ValueError or CatalogError."""
    if key == "adapters":
        is_off = isinstance(node.value, str) and node.value.lower() in _NO
        return [] if is_off else [_read_adapter(item, folder) for item in node.as_list()]
    if key == "devices" and isinstance(node.value, str) and node.value.lower() in ("auto", "all"):
        return []
    if dict in FIELD_TYPES[key]:
        return _read_variable(Node(node.as_mapping(f"`{key}`", "language: French"), node.origin))
    if tuple in FIELD_TYPES[key]:
        return [_read_text(key, str(item.value), folder) for item in split_items(key, node)]
    return _read_text(key, node.as_text(f"`{key}`"), folder)


def _read_text(key: str, text: str, folder: Path) -> object:
    """Returns what one value, or one item of a list, means for the key. Raises ValueError."""
    types = FIELD_TYPES[key]
    word = text.strip().lower()
    if word in _WORDS.get(key, ()):
        return _WORDS[key][word]
    if word in types:  # one of the words of a Literal
        return word
    if is_free_text(key):
        return None if key == "system" and not text else text  # an empty `system` undoes that of `defaults`
    if key == "template" and ("{{" in text or "{%" in text):
        raise ValueError("expected a file's path; save the template in a file and name that")
    if len(text) > _MAX_VALUE_LENGTH:
        raise ValueError(f"expected at most {_MAX_VALUE_LENGTH} characters")
    if re.fullmatch("[“‘].*[”’]", text, re.DOTALL):
        raise ValueError("YAML takes curly quotes as part of the text, so type straight ones")
    if str in types or Path in types:
        return _read_reference(key, text, folder)
    return _read_amount(key, word)


def read_path(text: str, folder: Path) -> Path:
    """Returns the path with `~` and variables expanded, and relative to `folder`. Raises ValueError."""
    if re.search("[\0-\x1f\x85\u2028\u2029]", text):
        raise ValueError(f"the path has a control character. {WINDOWS_PATH.rstrip('.')}")
    if re.match(r"https?://|(huggingface|hf)\.co/", text):
        raise ValueError("expected a path on this machine; a Hub address goes under `hf`")
    # Unlike Path's, these leave what they can't expand as it is.
    text = os.path.expanduser(os.path.expandvars(text))
    if text.startswith((".\\", "..\\")):
        text = text.replace("\\", "/")
    return folder / text


def read_name(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"expected a name of 1 to {MAX_NAME_LENGTH} printable characters")
    return text.strip()


def _read_reference(key: str, text: str, folder: Path) -> Path | str:
    """Reads a text that may refer to a file, a repo, a model or a node."""
    match key:
        case "hf":
            return str(RepoRef.parse(text))
        case "aliases" | "devices":
            return read_name(text)
        case "rpc":
            address = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text.strip(), re.ASCII)
            if not address or not 0 < int(address[1]) < 2**16:
                raise ValueError("expected host:port, such as 127.0.0.1:50052")
            return address[0]
        case "template" if re.fullmatch(r"[\w-]+", text) and not os.path.exists(folder / text):
            names = ", ".join(TEMPLATE_NAMES)
            raise ValueError(f"expected a Jinja file or one of {names}.{did_you_mean(text, TEMPLATE_NAMES)}")
        case "draft":  # only the whole catalog can tell a name from a repo, so both stay text
            with suppress(ValueError):
                if RepoRef.parse(text).file:
                    return text
            if not text.lower().endswith(".gguf") and not text.startswith(("/", ".", "~")):
                return read_name(text)
    return read_path(text, folder) if Path in FIELD_TYPES[key] else text


def _read_amount(key: str, word: str) -> float | str:
    """Reads a size, a time or a number. Any other word is returned as it is, for pydantic to take or refuse."""
    types = FIELD_TYPES[key]
    if re.fullmatch(r"[0-9]+,[0-9]{1,2} ?[a-z]+", word) and IN_TOKENS not in types:  # 1,5 GiB
        word = word.replace(",", ".")
    if IN_SECONDS in types:
        return parse_duration(word)
    if IN_BYTES in types:
        size = parse_size(word)
        if 0 < size < 2**16 and word[-1].isdigit():
            raise ValueError(f"a size needs its unit, such as {word}GiB or {word}MiB")
        return size
    is_large = IN_TOKENS in types or key == "rope.base"  # then both 8.192 and 8,192 mark thousands
    if is_large and re.fullmatch(DOTTED_THOUSANDS, word):
        word = word.replace(".", "")
    elif float in types and not is_large:
        word = word.replace(",", ".")  # 0,7
    elif re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", word):
        word = word.replace(",", "")
    if IN_TOKENS in types and word[:1].isdigit():
        return parse_count(word)
    with suppress(ValueError):
        return float(word)
    return word


def split_items(key: str, node: Node) -> list[Node]:
    """Returns the items of a key that takes a list, as their author meant them."""
    if key in STOP_KEYS and re.fullmatch(_BRACKETED_MARKER, bracketed_word(node)):
        return [Node(f"[{bracketed_word(node)}]", node.origin)]
    items = []
    for item in node.as_list():
        if key in STOP_KEYS and bracketed_word(item):
            item = Node(f"[{bracketed_word(item)}]", item.origin)
        text = item.as_text(f"Each item of `{key}`")
        if key in STOP_KEYS:
            texts = _read_stop_texts(text, item.style)
        elif item.style and item is not node:  # only quotes inside a list keep a comma in a name
            texts = [text]
        else:
            texts = [name.strip() for name in re.split("[,;]", text) if name.strip()] or [text]
        items += [replace(item, value=each) for each in texts]
    return items


def bracketed_word(node: Node) -> str:
    """Returns the word of `[WORD]`, which is a list to YAML and may be a text to its author, or else ""."""
    match node.value:
        case [Node(value=str(word), style="")] if node.style == "[" and re.fullmatch(r"[/|]?\w+\|?", word):
            return word
    return ""


def _read_stop_texts(text: str, style: str) -> list[str]:
    r"""Splits `<|im_end|>, </s>` in two, and reads `\n`, `\r` and `\t` as escapes outside double quotes too."""
    if not style and re.fullmatch(r"<[^<>\s]+>(?:, *<[^<>\s]+>)+", text):
        return re.findall(r"<[^<>\s]+>", text)
    # A small letter after the escape may make a word, as in LaTeX's `\newpage`.
    if style in ("", "'") and not re.search(r"\\(?![nrt](?![a-z]))", text):
        return [text.replace(r"\n", "\n").replace(r"\r", "\r").replace(r"\t", "\t")]
    return [text]


def _read_adapter(item: Node, folder: Path) -> dict[str, Path | str]:
    """Returns the fields of an `Adapter`, from a path, a repo, or a mapping with a `scale`."""
    nodes = {"path": item} if isinstance(item.value, str) else item.as_mapping("An adapter", "path: ./a.gguf")
    for key, node in nodes.items():
        if key not in _ADAPTER_KEYS:
            raise node.error(f"Unknown key {key[:100]!r} in an adapter.{suggest_key(key, _ADAPTER_KEYS)}")
    path, hf, scale = (nodes[key].as_text(f"An adapter's `{key}`") if key in nodes else "" for key in _ADAPTER_KEYS)
    if bool(path) == bool(hf):
        raise item.error("An adapter needs one `path` or one `hf`, as in `{path: ./adapter.gguf, scale: 0.8}`.")
    repo = str(RepoRef.parse(hf)) if hf else canonical_repo(path)
    if path and os.path.exists(folder / path.partition("/")[0]):  # `owner/repo` is a path if that folder exists
        repo = None
    return {"source": repo or read_path(path, folder), "scale": scale.replace(",", ".") or "1"}


def _read_variable(node: Node) -> object:
    """Gives unquoted words and numbers in a template variable their types, since a template takes any text for true."""
    if isinstance(node.value, list):
        return [_read_variable(item) for item in node.as_list()]
    if isinstance(node.value, dict):
        return {name: _read_variable(item) for name, item in node.value.items()}
    if node.value is None or node.style:
        return node.value
    number = re.fullmatch(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?", node.value)
    if number and math.isfinite(float(node.value)):
        return float(node.value) if any(number.groups()) else int(node.value)
    words = dict.fromkeys(_YES, True) | dict.fromkeys(("off", "no", "false"), False) | {"null": None}
    return words.get(node.value.lower(), node.value)
