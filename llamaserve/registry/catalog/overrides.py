"""Reads catalog keys from the command line. They are read as the catalog's are, and win over them."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.overrides import Override
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.entry import KEYS, SYNONYMS, Setting, SettingsByKey, read_entry, with_settings
from llamaserve.registry.catalog.file import OWN_KEYS
from llamaserve.registry.catalog.values import STOP_KEYS, is_free_text
from llamaserve.registry.catalog.yaml_tree import Node, YamlLoader


def read_overrides(overrides: Sequence[Override], folder: Path) -> SettingsByKey:
    """Returns the checked values of the overrides, with paths relative to `folder`. Raises CatalogError."""
    settings: SettingsByKey = {}
    for override in overrides:
        for key, setting in _read_override(override, folder).items():
            settings[key] = _combine(key, settings[key], setting) if key in settings else setting
    if "path" in settings and "hf" in settings:
        raise CatalogError(f"{settings['hf'].origin}: A model has a `path` or an `hf`. Keep one.")
    return settings


def check_targets(overrides: SettingsByKey, names: Sequence[str]) -> None:
    """Raises CatalogError if the overrides would change no model, or give one file or name to several."""
    for key, setting in overrides.items():
        if not names:
            raise CatalogError(
                f"{setting.origin} changes the models that the command names, and it names none. "
                f"Name one, or put `{key}` under `defaults` in the catalog."
            )
        if key in OWN_KEYS and len(names) > 1:
            raise CatalogError(f"{setting.origin}: `{key}` belongs to one model, so name only one.")


def apply_overrides(spec: ModelSpec, overrides: SettingsByKey) -> ModelSpec:
    """Returns the model with the overrides. A `path` or an `hf` among them replaces both of its own."""
    if "path" in overrides or "hf" in overrides:
        origins = {key: origin for key, origin in spec.origins.items() if key not in ("path", "hf")}
        spec = spec.model_copy(update={"path": None, "hf": None, "origins": origins})
    return with_settings(spec, overrides)


def _read_override(override: Override, folder: Path) -> SettingsByKey:
    key = override.key.strip().replace("-", "_")
    if key in Sampling.model_fields:
        key = f"sampling.{key}"
    node = Node(override.text or None, override.source)
    if _is_list_or_mapping(key, override.text):
        node = YamlLoader(override.text, override.source, show_lines=False).load()
    outer, _, inner = key.partition(".")
    if inner:
        node = Node({inner: node}, override.source)
    settings = read_entry(Node({outer: node}, override.source), "the model's settings", folder)
    if settings:
        return settings
    # Where a catalog would skip an empty value, this one undoes what the catalog says.
    key = SYNONYMS.get(key, key)
    if key not in KEYS or key in ("path", "hf"):
        raise CatalogError(f"{override.source}: `{key}` needs a value.")
    return {key: Setting(attrgetter(key)(Entry()), override.source)}


def _is_list_or_mapping(key: str, text: str) -> bool:
    """Returns whether to parse the text as YAML. The shell has taken any quotes, so other text stands as it is."""
    if key == "template" or (key in KEYS and is_free_text(key)):
        return False
    return text.startswith(('["', "['", "[]") if key in STOP_KEYS else ("[", "{"))  # a stop text may have brackets


def _combine(key: str, first: Setting, second: Setting) -> Setting:
    """Joins two values of a key that is given twice. Lists and mappings add up, and other values must agree."""
    if isinstance(first.value, tuple):
        return Setting(first.value + second.value, second.origin)
    if isinstance(first.value, dict):
        return Setting(first.value | second.value, second.origin)
    if first.value != second.value:
        raise CatalogError(f"{second.origin} and {first.origin} give `{key}` different values. Keep one.")
    return second
