"""Reads the keys of one model, or of `defaults`, and makes a ModelSpec of them."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import Entry, ModelSpec, Prefixes, Rope
from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.names import did_you_mean
from llamaserve.registry.catalog.nested_values import read_adapters, read_template_vars
from llamaserve.registry.catalog.plain_readings import as_meant
from llamaserve.registry.catalog.values import LISTS, read_value
from llamaserve.registry.catalog.yaml_tree import Node

GROUPS: Mapping[str, type[BaseModel]] = MappingProxyType({"prefixes": Prefixes, "rope": Rope, "sampling": Sampling})
KEYS = (
    *(key for key in Entry.model_fields if key not in GROUPS),
    *(f"{group}.{key}" for group, model in GROUPS.items() for key in model.model_fields),
)
PREFIXES = "prefixes.query", "prefixes.document"  # kept as written, with their blanks and capitals
_EXAMPLES = {"prefixes": 'query: "query: "', "rope": "scaling: yarn", "sampling": "temperature: 0.7"}
# Other programs' names.
SYNONYMS = MappingProxyType(
    {"n_ctx": "context", "n_gpu_layers": "gpu_layers", "rope_freq_base": "rope.base", "rope_freq_scale": "rope.factor"}
    | {"mmproj": "projector", "lora": "adapters"}
)


class Setting(NamedTuple):
    value: Any
    origin: str


Written = dict[str, Setting]  # by key, such as "rope.base"


def read_entry(entry: Node, name: str, folder: Path) -> Written:
    """Raises CatalogError. Paths are taken relative to `folder`."""
    written: Written = {}
    spellings: dict[str, str] = {}
    for spelling, node in flatten(entry, name):
        if spelling not in KEYS and spelling not in SYNONYMS:
            raise _unknown_key(spelling, node, name)
        if node.value is None or (node.value == "" and spelling not in (*LISTS, *PREFIXES, "system")):
            continue
        key = SYNONYMS.get(spelling, spelling)
        value = _value(spelling, node, folder)
        if key in written and not _agree(written[key].value, value):
            other = f"`{spellings[key]}` at {written[key].origin}"
            raise node.error(f"`{spelling}` disagrees with {other}; both set the same thing. Keep one.")
        written[key], spellings[key] = Setting(value, node.origin), spelling
    return written


def make_spec(name: str, written: Written) -> ModelSpec:
    values: dict[str, Any] = {}
    for key, setting in written.items():
        group, _, field = key.rpartition(".")
        (values.setdefault(group, {}) if group else values)[field] = setting.value
    return ModelSpec(name=name, origins={key: setting.origin for key, setting in written.items()}, **values)


def flatten(entry: Node, name: str) -> Iterator[tuple[str, Node]]:
    for key, node in entry.mapping(repr(name), "path: ./model.gguf").items():
        if key in GROUPS:
            example = _EXAMPLES[key]
            yield from ((f"{key}.{inner}", item) for inner, item in node.mapping(f"`{key}`", example).items())
        else:
            yield key, node


def _unknown_key(key: str, node: Node, name: str) -> CatalogError:
    group, _, field = key.rpartition(".")
    homes = {known.rpartition(".")[2]: known.rpartition(".")[0] for known in KEYS}
    siblings = GROUPS[group].model_fields if group in GROUPS else [*Entry.model_fields, *SYNONYMS]
    if ":" in key:
        hint = " Put a space after the colon."
    elif field in homes:
        hint = f" It belongs under `{homes[field]}:`." if homes[field] else " It belongs directly under the model."
    elif node.value is None and not did_you_mean(field, homes) and (" " in key or field[:1].isdigit()):
        hint = " Between braces a comma ends a value, so put a value that has one in quotes."
    else:
        hint = did_you_mean(field, siblings) or did_you_mean(field, homes) or f" The keys are: {', '.join(siblings)}."
    return node.error(f"Unknown key {reprlib.repr(key)} in {name!r}.{hint}")


def _value(spelling: str, node: Node, folder: Path) -> Any:
    key = SYNONYMS.get(spelling, spelling)
    if key == "adapters":
        return _checked(spelling, read_adapters(node, folder), node)
    if key == "template_vars":
        return read_template_vars(node)
    meant = as_meant(key, node)
    items = meant.value if isinstance(meant.value, list) and key in LISTS else [meant]
    values = []
    for item in items:
        if not isinstance(item.value, str):
            raise item.error(f"`{spelling}` takes {'texts' if key in LISTS else 'one value'}. Put text in quotes.")
        try:
            values.append(_translate(spelling, item.value, folder))
        except ValueError as error:
            raise _bad_value(spelling, item, str(error)) from None
    return _checked(spelling, values if key in LISTS else values[0], node)


def _translate(spelling: str, text: str, folder: Path) -> object:
    if spelling in PREFIXES:
        return text
    if spelling == "system":
        return text or None  # an empty one undoes that of `defaults`
    value = read_value(SYNONYMS.get(spelling, spelling), text, folder)
    # To llama-cpp-python, 0 means the model's own value.
    if value == 0 and spelling in ("n_ctx", "rope_freq_base", "rope_freq_scale"):
        return "auto" if spelling == "n_ctx" else None
    return 1 / value if spelling == "rope_freq_scale" and isinstance(value, int | float) else value


def _checked(spelling: str, value: object, node: Node) -> Any:
    group, _, field = SYNONYMS.get(spelling, spelling).rpartition(".")
    try:
        return getattr(GROUPS.get(group, Entry).model_validate({field: value}), field)
    except ValidationError as error:
        problems = error.errors()
        words = [word for problem in problems for word in problem.get("ctx", {}).get("expected", "").split("'")[1::2]]
        wants = (problem["msg"].removeprefix("Input should be ").split(", unable")[0] for problem in problems)
        expected = ", or ".join(wants) if problems[0]["msg"].startswith("Input should be ") else None
        reason = f"expected {expected}.{did_you_mean(str(value), words)}" if expected else problems[0]["msg"].lower()
        raise _bad_value(spelling, node, reason) from None


def _bad_value(key: str, node: Node, reason: str) -> CatalogError:
    shown = repr(node.value[:100]) if isinstance(node.value, str) else "this list"
    return node.error(f"`{key}` can't be {shown}: {reason}{'' if reason.endswith(('.', '?')) else '.'}")


def _agree(first: object, second: object) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-3)  # a scale of 0.3333 is a factor of 3
    return first == second
