"""The catalog as it is now: the file, the command line's models, the folders and what was pulled."""

import logging
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from llamaserve.core.errors import CatalogError, UnknownModel
from llamaserve.core.files import FileVersion, file_version
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.text import one_line
from llamaserve.registry.catalog.entry import Setting, Written, make_spec
from llamaserve.registry.catalog.file import CatalogFile, locate_catalog, read_catalog, shipped_catalog
from llamaserve.registry.catalog.folders import scan_folder
from llamaserve.registry.catalog.names import Catalog, did_you_mean
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import model_stem
from llamaserve.registry.repo import RepoRef

log = logging.getLogger(__name__)

_COMMAND_LINE = "command line"


class CatalogSource:
    """Raises CatalogError or UnknownModel at the start. After that, a mistake leaves the last good catalog."""

    def __init__(self, path: Path | None, store: ModelStore, extra: Sequence[str] = ()) -> None:
        self.path = locate_catalog(path)
        self.problem: str | None = None
        self._store = store
        self._lock = threading.Lock()
        self._watched = self._file_versions()
        self._file = self._read()
        self._named: dict[str, Written] = {}  # the command line's models that the catalog lacks
        listed = Catalog(self._gather(self._file))
        self.extra_names = tuple(dict.fromkeys(self._name(model, listed) for model in extra))
        self._catalog = _with_default_checked(self._build(self._file), self._file)

    def current(self) -> Catalog:
        with self._lock:
            if changed := {path for path, seen in self._watched.items() if file_version(path) != seen}:
                self._watched = self._file_versions()
                must_read = self.path in changed or self.problem
                self._catalog = self._read_again() if must_read else self._build(self._file)
            return self._catalog

    def _file_versions(self) -> dict[Path, FileVersion | None]:
        return {path: file_version(path) for path in (self.path, self._store.pulled_list.path)}

    def _read(self) -> CatalogFile:
        file = read_catalog(self.path)
        for folder, origin in file.folders:
            # Only a warning, since it may be on a drive that comes and goes.
            if not os.path.isdir(folder):  # noqa: PTH112  (Path's can raise)
                log.warning("%s: There is no folder %s, so it adds no models.", origin, folder)
        return file

    def _read_again(self) -> Catalog:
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
        log.info("Read %s again.", self.path)
        return catalog

    def _build(self, file: CatalogFile) -> Catalog:
        models = self._gather(file)
        # Someone who runs `serve MODEL` means that one, unless a catalog of their own says otherwise.
        if file.default and not (self.extra_names and self.path == shipped_catalog()):
            default = Catalog(models).get(file.default.value)
            return Catalog(models, default.name if default else file.default.value)
        return Catalog(models, next((name for name in (*self.extra_names, *models) if name in models), None))

    def _gather(self, file: CatalogFile) -> dict[str, ModelSpec]:
        models = {**file.models} | {name: make_spec(name, file.defaults | own) for name, own in self._named.items()}
        taken = {name for spec in models.values() for name in (spec.name, *spec.aliases)}
        for path, origin in self._in_folders(file).items():
            stem = model_stem(path.name)
            names = map(one_line, (stem, f"{path.parent.name}/{stem}", path.as_posix()))
            free = [name for name in names if name not in taken]
            if free and not (stem in models and models[stem].path == path):
                models[free[0]] = make_spec(free[0], file.defaults | {"path": Setting(path, origin)})
                taken.add(free[0])
        taken |= {spec.hf for spec in models.values() if spec.hf}
        for repo in self._store.pulled():
            if repo not in taken:
                models[repo] = make_spec(repo, file.defaults | {"hf": Setting(repo, "llamaserve pull")})
        listed = Catalog(models)
        return {name: _with_draft_found(spec, listed) for name, spec in models.items()}

    def _in_folders(self, file: CatalogFile) -> dict[Path, str]:
        """Each GGUF, with the line that lists its folder."""
        found: dict[Path, str] = {}
        for folder, origin in file.folders:
            scan = scan_folder(folder)
            self._watched |= scan.folders
            found |= dict.fromkeys(scan.models, origin)
        return found

    def _name(self, model: str, listed: Catalog) -> str:
        """The name under which a command's MODEL is served."""
        if spec := listed.get(model):
            return spec.name
        path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111  (Path's raises for an unknown user)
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


def resolve(model: str | None, catalog_path: Path | None, store: ModelStore) -> ModelSpec:
    """The model that a command's MODEL means: a name, a GGUF's path or a repo. None is the default."""
    source = CatalogSource(catalog_path, store, [model] if model else [])
    return source.current().find(source.extra_names[0] if model else None)
