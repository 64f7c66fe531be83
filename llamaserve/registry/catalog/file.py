"""Reads the catalog file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.registry.catalog.entry import Setting, Written, make_spec, read_entry
from llamaserve.registry.catalog.names import did_you_mean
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
OWN_KEYS = ("path", "hf", "aliases")  # can't be shared through `defaults`
_LARGEST = 8 * 2**20


@dataclass(frozen=True)
class CatalogFile:
    models: Mapping[str, ModelSpec]
    default: Setting | None
    defaults: Written
    folders: tuple[Setting, ...]
    is_blank: bool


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
    for key, entry in section.mapping("`models`", "my-model: {path: ./model.gguf}").items():
        spec = _model(key, entry, defaults, folder)
        for name in dict.fromkeys((spec.name, *spec.aliases)):
            if name in taken:
                raise entry.error(f"The name {name!r} already belongs to {taken[name]!r}. Give it to one model.")
            taken[name] = spec.name
        models[spec.name] = spec
    return models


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
    return make_spec(name, defaults | written)


def _folders(section: Node, folder: Path) -> tuple[Setting, ...]:
    folders = []
    for item in section.value if isinstance(section.value, list) else [section]:
        if not isinstance(item.value, str | None):
            raise item.error("`folders` takes paths, such as `folders: [~/models]`.")
        try:
            if item.value:
                folders.append(Setting(read_path(item.value, folder), item.origin))
        except ValueError as error:
            raise item.error(f"`folders` can't be {str(item.value)[:100]!r}: {error}.") from None
    return tuple(folders)
