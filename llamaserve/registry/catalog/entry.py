"""Reads the keys of one model, or of `defaults`, and makes a ModelSpec of them."""

import math
import reprlib
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import FIELD_TYPES, GROUPS, Entry, ModelSpec
from llamaserve.registry.catalog import values
from llamaserve.registry.catalog.names import did_you_mean, suggest_key
from llamaserve.registry.catalog.yaml_tree import Node

KEYS = tuple(FIELD_TYPES)
# The names that llama-cpp-python and llama.cpp use, with our key for each.
SYNONYMS = {"n_ctx": "context", "n_gpu_layers": "gpu_layers", "rope_freq_base": "rope.base"}
SYNONYMS |= {"rope_freq_scale": "rope.factor", "mmproj": "projector", "lora": "adapters"}
_EXAMPLES = {"prefixes": 'query: "query: "', "rope": "scaling: yarn", "sampling": "temperature: 0.7"}


class Setting(NamedTuple):
    value: Any
    origin: str  # the file and line, or the flag, that set it


SettingsByKey = dict[str, Setting]  # a key of a group has a dot, as in "rope.base"


def read_entry(entry: Node, name: str, folder: Path) -> SettingsByKey:
    """Returns the checked values that the entry sets, with paths relative to `folder`. Raises CatalogError."""
    settings: SettingsByKey = {}
    typed: dict[str, tuple[str, Node]] = {}  # how the user wrote each key and its value, for messages
    for spelling, node in flatten(entry, name):
        key = SYNONYMS.get(spelling, spelling)
        if key not in KEYS:
            raise _unknown_key(spelling, node, name)
        keeps_empty_text = values.is_free_text(key) or key in values.STOP_KEYS
        if node.value is None or (node.value == "" and not keeps_empty_text):
            continue
        value = _read_value(spelling, node, folder)
        if key in settings and not _agree(settings[key].value, value):
            other = f"`{typed[key][0]}` at {settings[key].origin}"
            raise node.error(f"`{spelling}` disagrees with {other}; both set the same thing. Keep one.")
        settings[key] = Setting(value, node.origin)
        typed[key] = spelling, node
    try:
        spec = make_spec(name, settings)
    except ValidationError as error:
        raise _explain(error, typed) from None
    return {key: Setting(attrgetter(key)(spec), setting.origin) for key, setting in settings.items()}


def make_spec(name: str, settings: SettingsByKey) -> ModelSpec:
    fields: dict[str, Any] = {}
    for key, setting in settings.items():
        group, _, field = key.rpartition(".")
        target = fields.setdefault(group, {}) if group else fields
        target[field] = setting.value
    return ModelSpec(name=name, origins={key: setting.origin for key, setting in settings.items()}, **fields)


def flatten(entry: Node, name: str) -> Iterator[tuple[str, Node]]:
    """Yields each key of the entry with its value. `rope: {base: 1}` gives the key "rope.base"."""
    for key, node in entry.as_mapping(repr(name), "path: ./model.gguf").items():
        if key in GROUPS:
            inner = node.as_mapping(f"`{key}`", _EXAMPLES.get(key, "key: value"))
            yield from ((f"{key}.{field}", item) for field, item in inner.items())
        else:
            yield key, node


def _read_value(spelling: str, node: Node, folder: Path) -> object:
    """Returns what the node means for our key, before pydantic checks it. `spelling` is the key or its synonym."""
    key = SYNONYMS.get(spelling, spelling)
    try:
        if key == "adapters":
            return values.read_adapters(node, folder)
        if dict in FIELD_TYPES[key]:
            return values.read_variable(Node(node.as_mapping(f"`{key}`", "language: French"), node.origin))
        if tuple in FIELD_TYPES[key]:
            return [values.read_text(key, str(item.value), folder) for item in values.split_items(key, node)]
        value = values.read_text(key, node.as_text(f"`{spelling}`"), folder)
    except ValueError as error:
        raise _bad_value(spelling, node, str(error)) from None
    # To llama-cpp-python, 0 means the model's own value.
    if value == 0 and spelling in ("n_ctx", "rope_freq_base", "rope_freq_scale"):
        return "auto" if spelling == "n_ctx" else None
    return 1 / value if spelling == "rope_freq_scale" and isinstance(value, float) else value


def _agree(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-3)  # a scale of 0.3333 is a factor of 3
    return first == second


def _unknown_key(key: str, node: Node, name: str) -> CatalogError:
    group, _, field = key.rpartition(".")
    groups = {known.rpartition(".")[2]: known.rpartition(".")[0] for known in KEYS}  # of each field
    siblings = GROUPS[group].model_fields if group in GROUPS else [*Entry.model_fields, *SYNONYMS]
    if ":" in key:
        hint = " Put a space after the colon."
    elif field in groups:
        hint = f" It belongs under `{groups[field]}:`." if groups[field] else " It belongs directly under the model."
    elif node.value is None and not did_you_mean(field, groups) and (" " in key or field[:1].isdigit()):
        hint = " Between braces a comma ends a value, so put a value that has one in quotes."
    else:
        hint = did_you_mean(field, siblings) or did_you_mean(field, groups) or suggest_key(field, siblings)
    return node.error(f"Unknown key {reprlib.repr(key)} in {name!r}.{hint}")


def _explain(error: ValidationError, typed: dict[str, tuple[str, Node]]) -> CatalogError:
    """Words pydantic's complaint about the first bad key, at that key's line."""
    first = error.errors()[0]
    location = first["loc"][:2] if first["loc"][0] in GROUPS else first["loc"][:1]
    spelling, node = typed[".".join(map(str, location))]
    if not first["msg"].startswith("Input should be "):
        return _bad_value(spelling, node, first["msg"].lower())
    # A union of types gives one problem for each of them.
    problems = [problem for problem in error.errors() if problem["loc"][: len(location)] == location]
    expected = ", or ".join(each["msg"].removeprefix("Input should be ").split(", unable")[0] for each in problems)
    words = expected.split("'")[1::2]
    return _bad_value(spelling, node, f"expected {expected}.{did_you_mean(str(first['input']), words)}")


def _bad_value(spelling: str, node: Node, reason: str) -> CatalogError:
    shown = repr(node.value[:100]) if isinstance(node.value, str) else "this list"
    return node.error(f"`{spelling}` can't be {shown}: {reason}{'' if reason.endswith(('.', '?')) else '.'}")
