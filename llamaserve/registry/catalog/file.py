"""Reads the catalog file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from llamaserve.core.errors import CatalogError
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.registry.catalog.doubts import doubt_at, doubts_in
from llamaserve.registry.catalog.entry import Setting, Written, make_spec, read_entry
from llamaserve.registry.catalog.names import did_you_mean
from llamaserve.registry.catalog.plain_readings import split_names
from llamaserve.registry.catalog.values import read_name, read_path
from llamaserve.registry.catalog.yaml_tree import Node, read_yaml

VERSION = 1
TOP_KEYS = MappingProxyType(
    {
        "version": f"The catalog's format. Unset means {VERSION}.",
        "default": "The model for requests that name none. Unset means the first one.",
        "defaults": "Keys that apply to every model, unless its entry has its own.",
        "folders": "Folders whose GGUFs are served in place, each under its file stem, and Ollama's stores.",
        "models": "The entries, by name.",
    }
)
OWN_KEYS = ("path", "hf", "aliases", "pooling")  # can't be shared through `defaults`
_LARGEST = 8 * 2**20


@dataclass(frozen=True)
class CatalogFile:
    models: Mapping[str, ModelSpec]
    default: Setting | None
    defaults: Written
    folders: tuple[Setting, ...]
    is_blank: bool

    @property
    def lint_warnings(self) -> list[Notice]:
        own = (doubt for spec in self.models.values() for doubt in spec.lint_warnings)
        return list(dict.fromkeys((*_shared_doubts(self.defaults), *own)))


def read_catalog(path: Path) -> CatalogFile:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise CatalogError(f"{path}: The catalog can't be read: {error.strerror}.") from None
    if data.startswith(b"GGUF"):
        raise CatalogError(f"{path}: This is a model, not a catalog. Name it without --catalog.")
    if len(data) > _LARGEST:
        raise CatalogError(f"{path}: A catalog can be at most {_LARGEST // 2**20} MiB.")
    return parse_catalog(data, path)


def parse_catalog(data: bytes, path: Path) -> CatalogFile:
    root = read_yaml(data, path)
    top = _top_level(root)
    defaults = read_entry(top["defaults"], "defaults", path.parent)
    for key in OWN_KEYS:
        if key in defaults:
            raise CatalogError(f"{defaults[key].origin}: `{key}` belongs to one model, so it can't be in `defaults`.")
    if doubts := tuple(doubts_in(top["defaults"], "defaults")):
        defaults["lint_warnings"] = Setting(doubts, top["defaults"].origin)
    default = top["default"]
    if not isinstance(default.value, str | None):
        raise default.error("`default` takes one model's name. Keys for every model go under `defaults`.")
    return CatalogFile(
        models=_models(top["models"], defaults, path.parent),
        default=Setting(default.value, default.origin) if default.value else None,
        defaults=defaults,
        folders=_folders(top["folders"], path.parent),
        is_blank=root.value is None,
    )


def _top_level(root: Node) -> dict[str, Node]:
    if not isinstance(root.value, dict | None):
        raise root.error("A catalog needs a line `models:` or `folders:`, with its entries indented under it.")
    keys = root.value or {}
    version = keys.get("version")
    if version and version.value not in (None, str(VERSION), f"{VERSION}.0"):
        raise version.error(f"This llamaserve reads only `version: {VERSION}`. Upgrade it, or correct the line.")
    for key, node in keys.items():
        nearest = did_you_mean(key, TOP_KEYS)
        holds_anchors = key.startswith("x-") or (node.reused and not nearest)
        if key not in TOP_KEYS and not holds_anchors:
            hint = " It belongs under a model or under `defaults`." if key in Entry.model_fields else nearest
            raise node.error(f"Unknown key {key[:100]!r}." + (hint or f" The keys are: {', '.join(TOP_KEYS)}."))
    return dict.fromkeys(TOP_KEYS, Node(None, root.origin)) | keys


def _models(section: Node, defaults: Written, folder: Path) -> dict[str, ModelSpec]:
    models: dict[str, ModelSpec] = {}
    taken: dict[str, str] = {}  # each name and alias, to the model that has it
    entries = section.mapping("`models`", "my-model: {path: ./model.gguf}")
    for key, entry in entries.items():
        spec = _model(key, entry, defaults, folder)
        whole = _typed_aliases(entry)
        for name in dict.fromkeys((spec.name, *(alias for alias in spec.aliases if alias in whole))):
            if name in taken:
                raise entry.error(f"The name {name!r} already belongs to {taken[name]!r}. Give it to one model.")
            taken[name] = spec.name
        models[spec.name] = spec
    return {name: _without_taken_aliases(spec, taken) for name, spec in models.items()}


def _typed_aliases(entry: Node) -> set[str]:
    if not (node := entry.mapping("A model", "path: ./model.gguf").get("aliases")):
        return set()
    return {str(item.value).strip() for item in (node.value if isinstance(node.value, list) else [node])}


def _without_taken_aliases(spec: ModelSpec, taken: dict[str, str]) -> ModelSpec:
    """`aliases: a, b` once was one name, so a clash of one of its parts must not stop the catalog."""
    if not (lost := [alias for alias in spec.aliases if taken.setdefault(alias, spec.name) != spec.name]):
        return spec
    message = "`aliases` has {!r}, which belongs to {!r} and is left out here. Remove it from one of them."
    doubts = (doubt_at(spec.origins["aliases"], message.format(alias, taken[alias])) for alias in lost)
    kept = tuple(alias for alias in spec.aliases if taken[alias] == spec.name)
    return spec.model_copy(update={"aliases": kept, "lint_warnings": (*spec.lint_warnings, *doubts)})


def _shared_doubts(defaults: Written) -> tuple[Notice, ...]:
    return tuple(defaults["lint_warnings"].value) if "lint_warnings" in defaults else ()


def _model(key: str, entry: Node, defaults: Written, folder: Path) -> ModelSpec:
    try:
        name = read_name(key)
    except ValueError as error:
        raise entry.error(f"A model can't be named {key[:100]!r}: {error}.") from None
    written = read_entry(entry, name, folder)
    if "path" in written and "hf" in written:
        raise entry.error(f"{name!r} has both `path` and `hf`. Keep one.")
    if "path" not in written and "hf" not in written:
        raise entry.error(f"{name!r} needs a `path` or an `hf`, indented under its name.")
    if (own := written.get("template_vars")) and (shared := defaults.get("template_vars")):
        written["template_vars"] = Setting(shared.value | own.value, own.origin)
    if doubts := tuple(doubts_in(entry, name, defaults)):
        written["lint_warnings"] = Setting((*_shared_doubts(defaults), *doubts), entry.origin)
    return make_spec(name, defaults | written)


def _folders(section: Node, folder: Path) -> tuple[Setting, ...]:
    folders = []
    for item in section.value if isinstance(section.value, list) else [section]:
        if not isinstance(item.value, str | None):
            raise item.error("`folders` takes paths, such as `folders: [~/models]`.")
        try:
            if item.value:
                folders += [Setting(path, item.origin) for path in _folder_paths(item.value, folder)]
        except ValueError as error:
            raise item.error(f"`folders` can't be {str(item.value)[:100]!r}: {error}.") from None
    return tuple(folders)


def _folder_paths(text: str, folder: Path) -> list[Path]:
    """A folder's name may have a comma, so the disk decides whether `a, b` is one or two."""
    whole, parts = read_path(text, folder), [read_path(part, folder) for part in split_names(text)]
    return parts if not os.path.isdir(whole) and all(map(os.path.isdir, parts)) else [whole]  # noqa: PTH112
