"""Turns what people type for a key into the value that they mean. Ranges are left to `core.spec`."""

import os
import re
from contextlib import suppress
from pathlib import Path

from llamaserve.core.model.spec import TEMPLATE_NAMES
from llamaserve.core.units import parse_count, parse_duration, parse_size
from llamaserve.registry.catalog.names import did_you_mean
from llamaserve.registry.catalog.yaml_tree import WINDOWS_PATH
from llamaserve.registry.repo import RepoRef

LISTS = ("aliases", "stop", "rpc", "sampling.dry_sequence_breakers")
_UNLIMITED = ("-1", "never", "none", "off", "no", "false", "unlimited")
_AUTO_OR_NONE = dict.fromkeys(("auto", "on", "yes", "true"), "auto") | dict.fromkeys(
    ("none", "off", "no", "false"), "none"
)
_THINKING = {"auto": None} | dict.fromkeys(("yes", "true"), "on") | dict.fromkeys(("no", "false", "none"), "off")
_LONGEST_NAME = 200
_LONGEST_VALUE = 4096


def read_value(key: str, text: str, folder: Path) -> object:
    """One value, or one item of a list. Raises ValueError."""
    if key == "template" and ("{{" in text or "{%" in text):
        raise ValueError("expected a file's path; save the template in a file and name that")
    if len(text) > _LONGEST_VALUE:
        raise ValueError(f"expected at most {_LONGEST_VALUE} characters")
    if re.fullmatch("[“‘].*[”’]", text, re.DOTALL):
        raise ValueError("YAML takes curly quotes as part of the text, so type straight ones")
    match key:
        case "path":
            return read_path(text, folder)
        case "hf":
            return str(RepoRef.parse(text))
        case "template":
            return _template(text, folder)
        case "projector" | "draft":
            return _AUTO_OR_NONE.get(text.strip().lower()) or (_model if key == "draft" else read_path)(text, folder)
        case "aliases":
            return read_name(text)
        case "rpc":
            return _address(text.strip())
        case _:
            return text if key in LISTS else _setting(key, text.strip().lower())


def read_path(text: str, folder: Path) -> Path:
    if re.search("[\0-\x1f\x85\u2028\u2029]", text):
        raise ValueError(f"the path has a control character. {WINDOWS_PATH.rstrip('.')}")
    if re.match(r"https?://|(huggingface|hf)\.co/", text):
        raise ValueError("expected a path on this machine; a Hub address goes under `hf`")
    # Unlike Path's, these leave what they can't expand as it is.
    text = os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111
    if text.startswith((".\\", "..\\")):
        text = text.replace("\\", "/")
    return folder / text


def read_name(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > _LONGEST_NAME:
        raise ValueError(f"expected a name of 1 to {_LONGEST_NAME} printable characters")
    return text.strip()


def _setting(key: str, word: str) -> object:
    match key:
        case "context" | "max_tokens" | "image_tokens" | "rope.original_context" if re.match(r"\d", word):
            return parse_count(word)
        case "image_tokens" if word in ("auto", "-1"):
            return None
        case "max_tokens" | "idle_unload" if word in _UNLIMITED:
            return None
        case "idle_unload":
            return parse_duration(word)
        case "gpu_memory":
            return None if word == "auto" else _memory(word)
        case "gpu_layers" if word in ("-1", "max"):
            return "all"
        case "thinking":
            return parse_count(word) or "off" if re.match(r"\d", word) else _THINKING.get(word, word)
        case "speculation":
            return {"false": "off", "no": "off", "true": "auto", "yes": "auto", "on": "auto"}.get(word, word)
        case "rope.scaling" if word in ("off", "no", "false"):
            return "none"
    return _number(word)


def _number(word: str) -> int | float | str:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", word):
        word = word.replace(",", "")
    try:
        number = float(word)
    except ValueError:
        return word
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _memory(word: str) -> int:
    size = parse_size(word)
    if 0 < size < 2**16 and word[-1].isdigit():
        raise ValueError(f"a size needs its unit, such as {word}GiB or {word}MiB")
    return size


def _template(text: str, folder: Path) -> Path | str:
    if (name := text.strip().lower()) in TEMPLATE_NAMES:
        return name
    path = read_path(text, folder)
    if re.fullmatch(r"[\w-]+", text) and not os.path.exists(path):  # noqa: PTH110  (Path's raises on a long name)
        nearest = did_you_mean(text, TEMPLATE_NAMES)
        raise ValueError(f"expected a Jinja file or one of {', '.join(TEMPLATE_NAMES)}.{nearest}")
    return path


def _model(text: str, folder: Path) -> Path | str:
    """A path, or else a name or a repo, which only the whole catalog can tell apart."""
    with suppress(ValueError):
        if RepoRef.parse(text).file:
            return text
    return (
        read_path(text, folder)
        if text.lower().endswith(".gguf") or text.startswith(("/", ".", "~"))
        else read_name(text)
    )


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ValueError("expected host:port, such as 127.0.0.1:50052")
    return text
