"""Catalog keys from the command line. They are read as the catalog's are, and win over them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.overrides import Override
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.entry import GROUPS, KEYS, PREFIXES, SYNONYMS, Setting, Written, read_entry
from llamaserve.registry.catalog.file import OWN_KEYS
from llamaserve.registry.catalog.values import LISTS
from llamaserve.registry.catalog.yaml_tree import Node, read_yaml

_FREE_TEXT = "system", "stop", "sampling.dry_sequence_breakers"  # where a bracket may be part of the text


def read_overrides(overrides: Sequence[Override], folder: Path) -> Written:
    """Raises CatalogError. Paths are taken relative to `folder`."""
    written: Written = {}
    for override in overrides:
        for key, setting in _read(override, folder).items():
            written[key] = _combined(key, written[key], setting) if key in written else setting
    if "path" in written and "hf" in written:
        raise CatalogError(f"{written['hf'].origin}: A model has a `path` or an `hf`. Keep one.")
    return written


def check_targets(overrides: Written, names: Sequence[str]) -> None:
    """An override must change some model, and a file or a name can't be given to several."""
    for key, setting in overrides.items():
        if not names:
            raise CatalogError(
                f"{setting.origin} changes the models that the command names, and it names none. "
                f"Name one, or put `{key}` under `defaults` in the catalog."
            )
        if key in OWN_KEYS and len(names) > 1:
            raise CatalogError(f"{setting.origin}: `{key}` belongs to one model, so name only one.")


def overridden(spec: ModelSpec, overrides: Written) -> ModelSpec:
    changes: dict[str, Any] = {"path": None, "hf": None} if overrides.keys() & {"path", "hf"} else {}
    origins = {key: origin for key, origin in spec.origins.items() if key not in changes}
    for key, setting in overrides.items():
        group, _, field = key.rpartition(".")
        if group:
            changes[group] = changes.get(group, getattr(spec, group)).model_copy(update={field: setting.value})
        else:
            changes[key] = setting.value
        origins[key] = setting.origin
    return spec.model_copy(update=changes | {"origins": origins})


def _read(override: Override, folder: Path) -> Written:
    key, source = override.key.strip().replace("-", "_"), override.source
    key = f"sampling.{key}" if key in Sampling.model_fields else key
    node = _node(key, override.text, source)
    outer, _, inner = key.partition(".")
    entry = Node({outer: Node({inner: node}, source) if inner else node}, source)
    if written := read_entry(entry, "the model's settings", folder):
        return written
    # Where a catalog would skip an empty value, this undoes what the catalog says.
    if (key := SYNONYMS.get(key, key)) not in KEYS or key in ("path", "hf"):
        raise CatalogError(f"{source}: `{key}` needs a value.")
    group, _, field = key.rpartition(".")
    return {key: Setting(GROUPS.get(group, Entry).model_fields[field].default, source)}


def _node(key: str, text: str, source: str) -> Node:
    """The shell has taken any quotes, so the text stands as it is, unless it is a list or a mapping."""
    openings = ('["', "['", "[]") if key in _FREE_TEXT else ("[", "{")
    if key in ("system", "template", *PREFIXES) or not text.startswith(openings):
        return Node(text or None, source)
    try:
        return _placed(read_yaml(text.encode(errors="replace"), Path(source)), source)
    except CatalogError as error:
        raise CatalogError(error.message.replace(f"{Path(source)}:1", source, 1)) from None


def _placed(node: Node, source: str) -> Node:
    node.origin = source
    for inner in node.value.values() if isinstance(node.value, dict) else node.value or ():
        if isinstance(inner, Node):
            _placed(inner, source)
    return node


def _combined(key: str, first: Setting, second: Setting) -> Setting:
    if key in LISTS or isinstance(first.value, tuple):
        return second._replace(value=(*first.value, *second.value))
    if isinstance(first.value, dict):
        return second._replace(value=first.value | second.value)
    if first.value != second.value:
        raise CatalogError(f"{second.origin} and {first.origin} give `{key}` different values. Keep one.")
    return second
