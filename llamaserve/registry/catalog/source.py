"""The catalog as it is now: the file, the command line's models, the folders and what was pulled."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llamaserve.core.errors import CatalogError, InvalidRequest, UnknownModel
from llamaserve.core.events import Notice
from llamaserve.core.files import FileVersion, file_version
from llamaserve.core.model.overrides import Override
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.text import one_line
from llamaserve.registry.catalog.entry import Setting, Written, make_spec
from llamaserve.registry.catalog.file import CatalogFile, read_catalog
from llamaserve.registry.catalog.folder_names import FolderNames
from llamaserve.registry.catalog.folders import scan_folder
from llamaserve.registry.catalog.names import Catalog, did_you_mean
from llamaserve.registry.catalog.ollama_store import find_store, scan_store
from llamaserve.registry.catalog.overrides import check_targets, overridden, read_overrides
from llamaserve.registry.catalog.places import (
    catalog_places,
    choose_catalog,
    is_catalog,
    is_from_folder,
    is_untouched,
    shipped_catalog,
)
from llamaserve.registry.catalog.shipped import find_shipped, shipped_models, with_makers_settings
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import model_stem
from llamaserve.registry.repo import RepoRef, names_the_hub

log = logging.getLogger(__name__)

_COMMAND_LINE, _PULLED = "command line", "llamaserve pull"


class CatalogSource:
    """Raises CatalogError or UnknownModel at the start. After that, a mistake leaves the last good catalog."""

    def __init__(
        self, path: Path | None, store: ModelStore, extra: Sequence[str] = (), overrides: Sequence[Override] = ()
    ) -> None:
        self._places, self._is_named = catalog_places(path), path is not None
        self.path = choose_catalog(self._places)
        self.problem: str | None = None
        self._store = store
        self._folder_names = FolderNames(store.cache_dir)
        self._lock = threading.Lock()
        self._watched = self._file_versions()
        self._file = self._read()
        self._named: dict[str, Written] = {}  # the command line's models that the catalog lacks
        self._overrides = read_overrides(overrides, Path.cwd())  # for the command line's models
        self.extra_names: tuple[str, ...] = ()
        listed = Catalog(self._gather(self._file), path=self.path)
        self.extra_names = tuple(dict.fromkeys(self._name(model, listed) for model in extra))
        check_targets(self._overrides, self.extra_names)
        self._catalog = _with_default_checked(self._build(self._file), self._file)

    def current(self) -> Catalog:
        with self._lock:
            if changed := {path for path, seen in self._watched.items() if file_version(path) != seen}:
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
        for doubt in self.lint_warnings:
            log.warning("%s", one_line(doubt.message))

    def to_pull(self, name: str) -> ModelSpec | None:
        """A listed model, a shipped one, or a repo that is named with its host."""
        if spec := self.current().get(name):
            return spec
        if shipped := find_shipped(name):
            return make_spec(shipped.name, self._file.defaults | _as_shipped(shipped))
        if not names_the_hub(name):
            return None
        try:
            repo = str(RepoRef.parse(name))
        except ValueError as error:
            raise InvalidRequest(f"{name[:200]!r} is no repo's name: {error}.", "model") from None
        return make_spec(repo, self._file.defaults | {"hf": Setting(repo, _PULLED)})

    def _file_versions(self) -> dict[Path, FileVersion | None]:
        return {path: file_version(path) for path in (*self._places, self._store.pulled_list.path)}

    def _read(self) -> CatalogFile:
        file = read_catalog(self.path)
        if not self._is_named and is_from_folder(self.path):
            _check_no_nodes(file, self.path)
        for folder, origin in file.folders:
            # Only a warning, since it may be on a drive that comes and goes.
            if not os.path.isdir(folder):  # noqa: PTH112  (Path's can raise)
                log.warning("%s: There is no folder %s, so it adds no models.", origin, folder)
        return file

    def _read_again(self) -> Catalog:
        before = self.path
        if is_catalog(before):  # an editor may remove or empty it for a moment as it saves
            self.path = choose_catalog(self._places)
        try:
            file = self._read()
            if file.is_blank and not self._file.is_blank:  # as it is for a moment while an editor saves
                raise CatalogError(f"{self.path}: The file is empty. To serve no model, write `models: {{}}`.")
            catalog = _with_default_checked(self._build(file), file)
        except CatalogError as error:
            if error.message != self.problem:
                log.error("%s The last good catalog stays in force.", error.message)
            self.problem = error.message
            return self._build(self._file)
        self._file, self.problem = file, None
        log.info("Read %s again." if self.path == before else "The catalog is now %s.", self.path)
        self.log_lint_warnings()
        return catalog

    def _build(self, file: CatalogFile) -> Catalog:
        models = self._gather(file)
        # Someone who runs `serve MODEL` means that one, unless a catalog of their own says otherwise.
        if file.default and not (self.extra_names and (self.path == shipped_catalog() or is_untouched(self.path))):
            default = Catalog(models).get(file.default.value)
            return Catalog(models, default.name if default else file.default.value, self.path)
        return Catalog(models, next((name for name in (*self.extra_names, *models) if name in models), None), self.path)

    def _gather(self, file: CatalogFile) -> dict[str, ModelSpec]:
        models = {**file.models} | {name: make_spec(name, file.defaults | own) for name, own in self._named.items()}
        taken = {name for spec in models.values() for name in (spec.name, *spec.aliases)}
        for name, own in self._in_folders(file, models, taken).items():
            models[name] = make_spec(name, file.defaults | own)
        taken |= {*models, *(spec.hf for spec in models.values() if spec.hf)}
        for repo in (repo for repo in self._store.pulled() if repo not in taken):
            name = next(
                (name for name, spec in shipped_models().items() if spec.hf == repo and name not in taken), repo
            )
            models[name] = make_spec(name, file.defaults | {"hf": Setting(repo, _PULLED)})
        models = {name: with_makers_settings(spec) for name, spec in models.items()}
        models |= {name: overridden(models[name], self._overrides) for name in self.extra_names if name in models}
        listed = Catalog(models)
        return {name: _with_draft_found(spec, listed) for name, spec in models.items()}

    def _in_folders(self, file: CatalogFile, listed: dict[str, ModelSpec], taken: set[str]) -> dict[str, Written]:
        stored: dict[str, Written] = {}
        origins: dict[Path, str] = {}  # each GGUF, with the line that lists its folder
        for folder, origin in file.folders:
            if store := find_store(folder):
                manifests = scan_store(store)
                self._watched |= manifests.watched
                stored |= {name: own for name, own in manifests.models.items() if name not in (*taken, *stored)}
            scan = scan_folder(folder)
            self._watched |= scan.folders
            origins |= dict.fromkeys(scan.models, origin)
        own_entries = {spec.path for name, spec in listed.items() if spec.path and model_stem(spec.path.name) == name}
        names = self._folder_names.assign([path for path in origins if path not in own_entries], {*taken, *stored})
        return {name: {"path": Setting(path, origins[path])} for path, name in names.items()} | stored

    def _name(self, model: str, listed: Catalog) -> str:
        """The name under which a command's MODEL is served."""
        if spec := listed.get(model):
            return spec.name
        path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111  (Path's raises for an unknown user)
        if not os.path.isfile(path) and (shipped := find_shipped(model)):  # noqa: PTH113
            self._named[shipped.name] = _as_shipped(shipped)
            return shipped.name
        if not file_version(path):
            with suppress(ValueError):
                return self._name_repo(str(RepoRef.parse(model)), listed)
            if path.suffix.lower() != ".gguf":
                return listed.find(model).name
        return self._name_file(path, listed)

    def _name_repo(self, repo: str, listed: Catalog) -> str:
        if spec := listed.get(repo):
            return spec.name
        self._named[repo] = {"hf": Setting(repo, _COMMAND_LINE)}
        return repo

    def _name_file(self, path: Path, listed: Catalog) -> str:
        name, own = one_line(model_stem(path.name)), {"path": Setting(path, _COMMAND_LINE)}
        spec = listed.models.get(name)
        is_listed = spec and spec.path and os.path.realpath(spec.path) == os.path.realpath(path)
        if not is_listed and self._named.setdefault(name, own) != own:
            raise UnknownModel(f"Two files would both be served as {name!r}. Give them names in a catalog.")
        return name


def _check_no_nodes(file: CatalogFile, path: Path) -> None:
    """Refuses `rpc` in a catalog that was found in the current folder, since it would send prompts to another host."""
    origins = [spec.origins["rpc"] for spec in file.models.values() if spec.rpc]
    if "rpc" in file.defaults and file.defaults["rpc"].value:
        origins.append(file.defaults["rpc"].origin)
    if origins:
        raise CatalogError(
            f"{origins[0]}: `rpc` sends your prompts to another machine, so a catalog that is only found in the "
            f"current folder can't have it. If this file is yours, name it: --catalog {path.name}"
        )


def _as_shipped(spec: ModelSpec) -> Written:
    return {"hf": Setting(spec.hf, spec.origins["hf"])}


def _with_draft_found(spec: ModelSpec, listed: Catalog) -> ModelSpec:
    """A `draft` that names another model becomes that model's path or repo."""
    if not isinstance(spec.draft, str) or spec.draft in ("auto", "none") or not (other := listed.get(spec.draft)):
        return spec
    return spec.model_copy(update={"draft": "auto" if other is spec else other.path or other.hf})


def _with_default_checked(catalog: Catalog, file: CatalogFile) -> Catalog:
    if file.default and not catalog.get(name := file.default.value):
        nearest = did_you_mean(name, catalog.models)
        raise CatalogError(f"{file.default.origin}: `default` names no model: {name[:100]!r}.{nearest}")
    return catalog


def resolve(
    model: str | None, catalog_path: Path | None, store: ModelStore, overrides: Sequence[Override] = ()
) -> ModelSpec:
    """The model that a command's MODEL means: a name, a GGUF's path or a repo. None is the default."""
    source = CatalogSource(catalog_path, store, [model] if model else [], overrides if model else ())
    return source.current().find(source.extra_names[0] if model else None)
