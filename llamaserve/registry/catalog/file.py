"""Reads the catalog file."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.errors import CatalogError
from llamaserve.core.events import Notice
from llamaserve.core.model.spec import Entry, ModelSpec
from llamaserve.registry.catalog.entry import Setting, SettingsByKey, read_entry, with_settings
from llamaserve.registry.catalog.lint import lint_entry
from llamaserve.registry.catalog.names import suggest_key
from llamaserve.registry.catalog.values import read_name, read_path
from llamaserve.registry.catalog.yaml_tree import Node, YamlLoader

VERSION = 1
TOP_KEYS = {
    "version": f"The catalog's format. Unset means {VERSION}.",
    "default": "The model for requests that name none. Unset means the first one.",
    "defaults": "Keys that apply to every model, unless its entry has its own.",
    "folders": "Folders whose GGUFs are served in place, each under its file stem, and Ollama's stores.",
    "models": "The entries, by name.",
}
OWN_KEYS = ("path", "hf", "aliases", "pooling")  # can't be shared through `defaults`
_MAX_BYTES = 8 * 2**20


@dataclass(frozen=True)
class CatalogFile:
    default: Setting  # its value is None if the file names none
    defaults: ModelSpec  # what every model starts from
    folders: list[Setting]
    is_blank: bool
    models: dict[str, ModelSpec] = field(default_factory=dict)

    @property
    def lint_warnings(self) -> list[Notice]:
        specs = self.defaults, *self.models.values()
        return list(dict.fromkeys(warning for spec in specs for warning in spec.lint_warnings))

    def with_defaults(self, name: str, own: SettingsByKey, warnings: Iterable[Notice] = ()) -> ModelSpec:
        """Returns a model that has its own settings and warnings on top of those of `defaults`."""
        update = {"name": name, "lint_warnings": (*self.defaults.lint_warnings, *warnings)}
        return with_settings(self.defaults, own).model_copy(update=update)


def read_catalog(path: Path) -> CatalogFile:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise CatalogError(f"{path}: The catalog can't be read: {error.strerror}.") from None
    if data.startswith(b"GGUF"):
        raise CatalogError(f"{path}: This is a model, not a catalog. Name it without --catalog.")
    if len(data) > _MAX_BYTES:
        raise CatalogError(f"{path}: A catalog can be at most {_MAX_BYTES // 2**20} MiB.")
    return parse_catalog(data, path)


def parse_catalog(data: bytes, path: Path) -> CatalogFile:
    """Returns the catalog that a file at `path` with these bytes holds. Raises CatalogError."""
    try:
        text = data.decode(json.detect_encoding(data))  # YAML and JSON tell their encodings apart in the same way
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CatalogError(f"{path}:{line}: This line is not valid {error.encoding}. Save the file as UTF-8.") from None
    root = YamlLoader(text.replace("\r\r\n", "\n"), str(path)).load()  # CRLF that was converted twice is one break
    top = _read_top_level(root)
    defaults = read_entry(top["defaults"], "defaults", path.parent)
    for key in OWN_KEYS:
        if key in defaults:
            raise CatalogError(f"{defaults[key].origin}: `{key}` belongs to one model, so it can't be in `defaults`.")
    default = top["default"]
    if not isinstance(default.value, str | None):
        raise default.error("`default` takes one model's name. Keys for every model go under `defaults`.")
    file = CatalogFile(
        default=Setting(default.value or None, default.origin),
        defaults=with_settings(ModelSpec(name="", lint_warnings=lint_entry(top["defaults"], "defaults")), defaults),
        folders=[_read_folder(item, path.parent) for item in top["folders"].as_list() if item.value],
        is_blank=root.value is None,
    )
    owners: dict[str, str] = {}  # the model that has each name and alias
    for key, entry in top["models"].as_mapping("`models`", "my-model: {path: ./model.gguf}").items():
        spec = _read_model(key, entry, file, path.parent)
        for name in dict.fromkeys((spec.name, *spec.aliases)):
            if name in owners:
                raise entry.error(f"The name {name!r} already belongs to {owners[name]!r}. Give it to one model.")
            owners[name] = spec.name
        file.models[spec.name] = spec
    return file


def _read_top_level(root: Node) -> dict[str, Node]:
    """Checks the version and the top-level keys, and returns a node for each of TOP_KEYS, empty if it is left out."""
    if not isinstance(root.value, dict | None):
        raise root.error("A catalog needs a line `models:` or `folders:`, with its entries indented under it.")
    top = dict.fromkeys(TOP_KEYS, Node(None, root.origin)) | (root.value or {})
    if top["version"].value not in (None, str(VERSION)):
        raise top["version"].error(f"This llamaserve reads only `version: {VERSION}`. Upgrade it, or correct the line.")
    for key, node in top.items():
        if key in Entry.model_fields:
            raise node.error(f"Unknown key {key!r}. It belongs under a model or under `defaults`.")
        if key not in TOP_KEYS and not key.startswith("x-"):
            hint = f"{suggest_key(key, TOP_KEYS)} A key that only holds anchors must start with `x-`."
            raise node.error(f"Unknown key {key[:100]!r}.{hint}")
    return top


def _read_model(key: str, entry: Node, file: CatalogFile, folder: Path) -> ModelSpec:
    try:
        name = read_name(key)
    except ValueError as error:
        raise entry.error(f"A model can't be named {key[:100]!r}: {error}.") from None
    own = read_entry(entry, name, folder)
    if "path" in own and "hf" in own:
        raise entry.error(f"{name!r} has both `path` and `hf`. Keep one.")
    if "path" not in own and "hf" not in own:
        raise entry.error(f"{name!r} needs a `path` or an `hf`, indented under its name.")
    if "template_vars" in own:
        variables, origin = own["template_vars"]
        own["template_vars"] = Setting(file.defaults.template_vars | variables, origin)
    return file.with_defaults(name, own, lint_entry(entry, name, file.defaults.origins))


def _read_folder(item: Node, folder: Path) -> Setting:
    text = item.as_text("Each item of `folders`")
    try:
        return Setting(read_path(text, folder), item.origin)
    except ValueError as error:
        raise item.error(f"`folders` can't be {text[:100]!r}: {error}.") from None
