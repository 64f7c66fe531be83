"""Keeps the catalog current, from the file, the command line's models, the folders and what was pulled."""

import logging
import os
import threading
from collections.abc import Container, Sequence
from pathlib import Path

from llamaserve.core.errors import CatalogError, InvalidRequest, UnknownModel
from llamaserve.core.events import Notice
from llamaserve.core.files import FileVersion, file_version
from llamaserve.core.model.overrides import Override
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.text import one_line
from llamaserve.registry.catalog.entry import Setting, SettingsByKey
from llamaserve.registry.catalog.file import CatalogFile, read_catalog
from llamaserve.registry.catalog.folders import FolderNames, scan_folder
from llamaserve.registry.catalog.names import Catalog, did_you_mean
from llamaserve.registry.catalog.ollama_store import find_store, scan_store
from llamaserve.registry.catalog.overrides import apply_overrides, check_targets, read_overrides
from llamaserve.registry.catalog.places import catalog_places, choose_catalog, is_catalog, is_from_folder
from llamaserve.registry.catalog.shipped import (
    apply_shipped_settings,
    find_shipped,
    is_copy_of_shipped,
    keep_former_download,
    shipped_name,
)
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import model_stem
from llamaserve.registry.repo import RepoRef, canonical_repo, names_the_hub
from llamaserve.registry.search_words import is_ollama_name, search_command

log = logging.getLogger(__name__)

# The origins that `show` gives for a model that is not in the file.
_COMMAND_LINE = "command line"
_PULLED = "llamaserve pull"


class CatalogSource:
    """Builds the catalog, and builds it again when one of its files or folders changes.

    `extra` has the models that the command names, and `overrides` apply to those. A mistake raises CatalogError or
    UnknownModel at the start. After that it is kept in `problem`, and the last good catalog stays in force.
    """

    def __init__(
        self, path: Path | None, store: ModelStore, extra: Sequence[str] = (), overrides: Sequence[Override] = ()
    ) -> None:
        self._places = catalog_places(path)
        self._is_named = path is not None
        self.path = choose_catalog(self._places)
        self.problem: str | None = None
        self._store = store
        self._folder_names = FolderNames(store.cache_dir)
        self._lock = threading.Lock()
        self._watched = self._file_versions()
        self._file = self._read()
        self._extra_models: dict[str, SettingsByKey] = {}  # the command line's models that the catalog lacks
        self._overrides = read_overrides(overrides, Path.cwd())
        self.extra_names: tuple[str, ...] = ()
        listed = Catalog(self._collect_models(self._file), path=self.path)
        self.extra_names = tuple(dict.fromkeys(self._add_model(model, listed) for model in extra))
        check_targets(self._overrides, self.extra_names)
        self._catalog = self._build(self._file)
        _check_default(self._catalog, self._file)

    def current(self) -> Catalog:
        """Returns the catalog, which is built again first if a watched file or folder has changed."""
        with self._lock:
            changed = {path for path, version in self._watched.items() if file_version(path) != version}
            if changed:
                self._watched = self._file_versions()
                must_read = changed.intersection(self._places) or self.problem
                self._catalog = self._read_again() if must_read else self._build(self._file)
            return self._catalog

    @property
    def folders(self) -> list[Path]:
        return [folder for folder, _ in self._file.folders]

    @property
    def lint_warnings(self) -> list[Notice]:
        return self._file.lint_warnings

    def log_lint_warnings(self) -> None:
        for warning in self.lint_warnings:
            log.warning("%s", one_line(warning.message))

    def to_pull(self, name: str) -> ModelSpec | None:
        """Returns the model that a request may pull: a listed one, a shipped one, or a repo named with its host."""
        if spec := self.current().get(name):
            return spec
        if shipped := find_shipped(name):
            return apply_shipped_settings(self._file.with_defaults(shipped.name, _repo_setting(shipped)))
        if not names_the_hub(name):
            return None
        try:
            repo = str(RepoRef.parse(name))
        except ValueError as error:
            raise InvalidRequest(f"{name[:200]!r} is no repo's name: {error}.", "model") from None
        return self.for_repo(repo)

    def for_repo(self, hf: str) -> ModelSpec:
        """Returns the entry that serves this repo and quant, or the one that will once it is pulled."""
        catalog = self.current()
        listed = (spec for spec in catalog.models.values() if spec.hf == hf)
        return next(listed, None) or apply_shipped_settings(_pulled_entry(hf, self._file, catalog.models))

    def _file_versions(self) -> dict[Path, FileVersion | None]:
        return {path: file_version(path) for path in (*self._places, self._store.pulled_list.path)}

    def _watch(self, path: Path) -> None:
        self._watched[path] = file_version(path)

    def _read(self) -> CatalogFile:
        file = read_catalog(self.path)
        if not self._is_named and is_from_folder(self.path):
            _check_no_nodes(file, self.path)
        for folder, origin in file.folders:
            # Only a warning, since it may be on a drive that comes and goes.
            if not os.path.isdir(folder):
                hint = " For several folders, write `[a, b]`." if {",", ";"} & set(str(folder)) else ""
                log.warning("%s: There is no folder %s, so it adds no models.%s", origin, folder, hint)
        return file

    def _read_again(self) -> Catalog:
        """Reads the file after a change. If it has a mistake, the catalog is built from the last good file."""
        before = self.path
        if is_catalog(before):  # an editor may remove or empty it for a moment as it saves
            self.path = choose_catalog(self._places)
        try:
            file = self._read()
            if file.is_blank and not self._file.is_blank:  # as it is for a moment while an editor saves
                raise CatalogError(f"{self.path}: The file is empty. To serve no model, write `models: {{}}`.")
            catalog = self._build(file)
            _check_default(catalog, file)
        except CatalogError as error:
            if error.message != self.problem:
                log.error("%s The last good catalog stays in force.", error.message)
            self.problem = error.message
            return self._build(self._file)
        self._file = file
        self.problem = None
        log.info("Read %s again." if self.path == before else "The catalog is now %s.", self.path)
        self.log_lint_warnings()
        return catalog

    def _build(self, file: CatalogFile) -> Catalog:
        """Collects the models and chooses the default one."""
        models = self._collect_models(file)
        # Someone who runs `serve MODEL` means that one, unless a catalog of their own says otherwise.
        default = file.default.value
        if not default or (self.extra_names and is_copy_of_shipped(file)):
            default = next((name for name in (*self.extra_names, *models) if name in models), None)
        elif spec := Catalog(models).get(default):
            default = spec.name
        return Catalog(models, default, self.path)

    def _collect_models(self, file: CatalogFile) -> dict[str, ModelSpec]:
        """Returns the models of the file, the command line, the folders and `pull`, with all their settings."""
        models = file.models | {name: file.with_defaults(name, own) for name, own in self._extra_models.items()}
        pulled = self._store.pulled()
        models = {name: keep_former_download(spec, pulled) for name, spec in models.items()}
        taken = {name for spec in models.values() for name in (spec.name, *spec.aliases)}
        for name, own in self._scan_folders(file, models, taken).items():
            models[name] = file.with_defaults(name, own)
        taken |= {*models, *(spec.hf for spec in models.values() if spec.hf)}
        for repo in (repo for repo in pulled if repo not in taken):
            spec = _pulled_entry(repo, file, {*taken, *models})
            models[spec.name] = spec
        models = {name: apply_shipped_settings(spec) for name, spec in models.items()}
        models |= {name: apply_overrides(models[name], self._overrides) for name in self.extra_names if name in models}
        listed = Catalog(models)
        return {name: _resolve_draft(spec, listed) for name, spec in models.items()}

    def _scan_folders(
        self, file: CatalogFile, listed: dict[str, ModelSpec], taken: set[str]
    ) -> dict[str, SettingsByKey]:
        """Returns the settings of the models in `folders`, by names that are not `taken`, and watches the folders."""
        stored: dict[str, SettingsByKey] = {}  # Ollama's models
        origins: dict[Path, str] = {}  # each GGUF, with the line that lists its folder
        for folder, origin in file.folders:
            if store := find_store(folder):
                found = scan_store(store, self._watch)
                stored |= {name: own for name, own in found.items() if name not in taken and name not in stored}
            origins |= dict.fromkeys(scan_folder(folder, self._watch), origin)
        # A file that the catalog lists under its own stem is not served twice.
        own_entries = {spec.path for name, spec in listed.items() if spec.path and model_stem(spec.path.name) == name}
        names = self._folder_names.assign([path for path in origins if path not in own_entries], {*taken, *stored})
        return {name: {"path": Setting(path, origins[path])} for path, name in names.items()} | stored

    def _add_model(self, model: str, listed: Catalog) -> str:
        """Adds a command's MODEL unless it is `listed` already, and returns the name under which it is served."""
        if spec := listed.get(model):
            return spec.name
        path = Path(os.path.expanduser(model)).absolute()
        shipped, repo = find_shipped(model), canonical_repo(model)
        if shipped and not os.path.isfile(path):
            name, own = shipped.name, _repo_setting(shipped)
        elif repo and not file_version(path) and not is_ollama_name(model):
            name, own = repo, {"hf": Setting(repo, _COMMAND_LINE)}
        elif file_version(path) or path.suffix.lower() == ".gguf":
            name, own = one_line(model_stem(path.name)), {"path": Setting(path, _COMMAND_LINE)}
            spec = listed.models.get(name)
            if spec and spec.path and os.path.realpath(spec.path) == os.path.realpath(path):
                return name
        else:
            raise listed.unknown(model, f" To look for it on the Hub, run `{search_command(model)}`.")
        if self._extra_models.setdefault(name, own) != own:
            raise UnknownModel(f"Two files would both be served as {name!r}. Give them names in a catalog.")
        return name


def _check_no_nodes(file: CatalogFile, path: Path) -> None:
    """Refuses `rpc` in a catalog that was found in the current folder, since it would send prompts to another host."""
    origins = [spec.origins["rpc"] for spec in (*file.models.values(), file.defaults) if spec.rpc]
    if origins:
        raise CatalogError(
            f"{origins[0]}: `rpc` sends your prompts to another machine, so a catalog that is only found in the "
            f"current folder can't have it. If this file is yours, name it: --catalog {path.name}"
        )


def _pulled_entry(hf: str, file: CatalogFile, taken: Container[str]) -> ModelSpec:
    """Returns the entry for a repo that the catalog lacks. It has its shipped name if that is free, or else its own."""
    name = shipped_name(hf)
    return file.with_defaults(name if name and name not in taken else hf, {"hf": Setting(hf, _PULLED)})


def _repo_setting(spec: ModelSpec) -> SettingsByKey:
    return {"hf": Setting(spec.hf, spec.origins["hf"])}


def _resolve_draft(spec: ModelSpec, listed: Catalog) -> ModelSpec:
    """Replaces a `draft` that names another model with that model's path or repo."""
    other = listed.get(spec.draft) if isinstance(spec.draft, str) and spec.draft not in ("auto", "none") else None
    if not other:
        return spec
    return spec.model_copy(update={"draft": "auto" if other is spec else other.path or other.hf})


def _check_default(catalog: Catalog, file: CatalogFile) -> None:
    name, origin = file.default
    if name and not catalog.get(name):
        raise CatalogError(f"{origin}: `default` names no model: {name[:100]!r}.{did_you_mean(name, catalog.models)}")


def resolve(
    model: str | None, catalog_path: Path | None, store: ModelStore, overrides: Sequence[Override] = ()
) -> ModelSpec:
    """Returns the model that a command's MODEL means: a name, a GGUF's path or a repo. None means the default."""
    source = CatalogSource(catalog_path, store, [model] if model else [], overrides if model else ())
    return source.current().find(source.extra_names[0] if model else None)
