"""Reads the keys of one model, or of `defaults`, in one pass of pydantic, and applies them to a ModelSpec."""

import math
import reprlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, ConfigDict, ValidationError, ValidationInfo, create_model

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import FIELDS, GROUPS, Entry, ModelSpec
from llamaserve.registry.catalog import values
from llamaserve.registry.catalog.names import did_you_mean, suggest_key
from llamaserve.registry.catalog.yaml_tree import Node

KEYS = tuple(FIELDS)
# The names that llama-cpp-python and llama.cpp use, with our key for each.
SYNONYMS = {"n_ctx": "context", "n_gpu_layers": "gpu_layers", "rope_freq_base": "rope.base"}
SYNONYMS |= {"rope_freq_scale": "rope.factor", "mmproj": "projector", "lora": "adapters"}
_EXAMPLES = {"prefixes": 'query: "query: "', "rope": "scaling: yarn", "sampling": "temperature: 0.7"}


class Setting(NamedTuple):
    value: Any
    origin: str  # the file and line, or the flag, that set it


SettingsByKey = dict[str, Setting]  # a key of a group has a dot, as in "rope.base"


def _read_node(spelling: str, node: Node, info: ValidationInfo) -> object:
    """Returns what the node means for a key or its synonym. It is the validator that runs before the field's own."""
    assert isinstance(info.context, Path)  # the folder that paths are relative to
    value = values.read_value(SYNONYMS.get(spelling, spelling), node, info.context)
    # To llama-cpp-python, 0 means the model's own value.
    if value == 0 and spelling in ("n_ctx", "rope_freq_base", "rope_freq_scale"):
        return "auto" if spelling == "n_ctx" else None
    return 1 / value if spelling == "rope_freq_scale" and isinstance(value, float) else value


def _field(spelling: str) -> Any:
    annotation = FIELDS[SYNONYMS.get(spelling, spelling)].rebuild_annotation()
    return Annotated[annotation, BeforeValidator(partial(_read_node, spelling))], None


# `Entry` as it is typed: with a field for each key and each synonym, which takes a Node.
_TypedEntry = create_model(
    "TypedEntry", __config__=ConfigDict(allow_inf_nan=False), **{key: _field(key) for key in (*KEYS, *SYNONYMS)}
)


def read_entry(entry: Node, name: str, folder: Path) -> SettingsByKey:
    """Returns the checked values that the entry sets, with paths relative to `folder`. Raises CatalogError."""
    nodes = {spelling: node for spelling, key, node in flatten(entry, name) if values.has_value(key, node)}
    try:
        typed = _TypedEntry.model_validate(nodes, context=folder)
    except ValidationError as error:
        raise _bad_value(error, nodes) from None
    settings: SettingsByKey = {}
    for spelling, node in nodes.items():
        key, value = SYNONYMS.get(spelling, spelling), getattr(typed, spelling)
        if key in settings and not _agree(settings[key].value, value):
            first = next(each for each in nodes if SYNONYMS.get(each, each) == key)
            other = f"`{first}` at {settings[key].origin}"
            raise node.error(f"`{spelling}` disagrees with {other}; both set the same thing. Keep one.")
        settings[key] = Setting(value, node.origin)
    return settings


def with_settings(spec: ModelSpec, settings: SettingsByKey) -> ModelSpec:
    """Returns the model with these settings in place of its own. Their values must be checked already."""
    changes: dict[str, Any] = {"origins": spec.origins | {key: setting.origin for key, setting in settings.items()}}
    for key, setting in settings.items():
        group, _, field = key.rpartition(".")
        if group:
            changes[group] = changes.get(group, getattr(spec, group)).model_copy(update={field: setting.value})
        else:
            changes[key] = setting.value
    return spec.model_copy(update=changes)


def flatten(entry: Node, name: str) -> Iterator[tuple[str, str, Node]]:
    """Yields each key as it is typed, our key for it, and its value. `rope: {base: 1}` has the key "rope.base"."""
    for outer, node in entry.as_mapping(repr(name), "path: ./model.gguf").items():
        nodes = {outer: node}
        if outer in GROUPS:
            inner = node.as_mapping(f"`{outer}`", _EXAMPLES.get(outer, "key: value"))
            nodes = {f"{outer}.{field}": item for field, item in inner.items()}
        for spelling, item in nodes.items():
            if spelling not in (*KEYS, *SYNONYMS):
                raise _unknown_key(spelling, item, name)
            yield spelling, SYNONYMS.get(spelling, spelling), item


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


def _bad_value(error: ValidationError, nodes: dict[str, Node]) -> CatalogError:
    """Words pydantic's complaint about the first bad key, at that key's line."""
    first = error.errors()[0]
    spelling = str(first["loc"][0])
    if first["msg"].startswith("Input should be "):
        messages = [each["msg"] for each in error.errors() if each["loc"][0] == spelling]  # one for each of its types
        expected = ", or ".join(message.removeprefix("Input should be ").split(", unable")[0] for message in messages)
        words = expected.split("'")[1::2]
        reason = f"expected {expected}.{did_you_mean(str(first['input']), words)}"
    else:
        reason = str(first["ctx"]["error"]) if first["type"] == "value_error" else first["msg"].lower()
    node = nodes[spelling]
    shown = repr(node.value[:100]) if isinstance(node.value, str) else "this list"
    return node.error(f"`{spelling}` can't be {shown}: {reason}{'' if reason.endswith(('.', '?')) else '.'}")
