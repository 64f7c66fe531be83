"""The catalog as it is now: the file, the command line's models, the folders and what was pulled."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamaserve.core.errors import CatalogError, UnknownModel
from llamaserve.core.repo import RepoRef
from llamaserve.core.spec import ModelSpec
from llamaserve.registry.catalog import Catalog, did_you_mean
from llamaserve.registry.catalog_entry import Setting, make_spec
from llamaserve.registry.catalog_file import CatalogFile, locate_catalog, read_catalog, shipped_catalog
from llamaserve.registry.folders import scan_folder
from llamaserve.registry.gguf_file import model_stem
from llamaserve.registry.stamp import Stamp, stamp
from llamaserve.registry.store import Store

log = logging.getLogger(__name__)


class CatalogSource:
    """Raises CatalogError or UnknownModel at the start. After that, a mistake leaves the last good catalog."""

    def __init__(self, path: Path | None, store: Store, extra: Sequence[str] = ()) -> None:
        self.path = locate_catalog(path)
        self.problem: str | None = None
        self._store = store
        self._lock = threading.Lock()
        self._watched = self._stamp_files()
        self._file = read_catalog(self.path)
        self._named: dict[str, tuple[str, Setting]] = {}  # from the command line: a name, to its key and value
        listed = Catalog(self._gather(self._file))
        self.extra_names = tuple(dict.fromkeys(self._name(model, listed) for model in extra))
        self._catalog = self._build(self._file, strict=True)

    def current(self) -> Catalog:
        with self._lock:
            if any(stamp(path) != seen for path, seen in self._watched.items()):
                self._refresh()
            return self._catalog

    def _stamp_files(self) -> dict[Path, Stamp]:
        return {path: stamp(path) for path in (self.path, self._store.ledger.path)}

    def _refresh(self) -> None:
        self._watched = self._stamp_files()
        try:
            file = read_catalog(self.path)
            self._catalog = self._build(file, strict=file.default != self._file.default)
            self._file, self.problem = file, None
        except CatalogError as error:
            if error.message != self.problem:
                log.error("%s The last good catalog stays in force.", error.message)
            self.problem = error.message
            self._catalog = self._build(self._file, strict=False)

    def _build(self, file: CatalogFile, *, strict: bool) -> Catalog:
        """`strict` refuses a `default` that names nothing. One whose file merely went away is no mistake."""
        models = self._gather(file)
        default = file.default and Catalog(models).get(file.default.value)
        if file.default and not default and strict:
            value, origin = file.default
            raise CatalogError(f"{origin}: `default` names no model: {value[:100]!r}.{did_you_mean(value, models)}")
        if self.extra_names and (not file.default or self.path == shipped_catalog()):
            return Catalog(models, self.extra_names[0])
        return Catalog(
            models, default.name if default else file.default.value if file.default else next(iter(models), None)
        )

    def _gather(self, file: CatalogFile) -> dict[str, ModelSpec]:
        models = dict(file.models)
        for name, (key, setting) in self._named.items():
            models[name] = make_spec(name, file.defaults | {key: setting})
        names = {name for spec in models.values() for name in (spec.name, *spec.aliases)}
        places = {spec.path or spec.hf for spec in models.values() if spec.hf or spec.name in self._named}
        for choices, key, setting in self._found(file):
            name = next((name for name in choices if name not in names), None)
            if name and setting.value not in places:
                models[name] = make_spec(name, file.defaults | {key: setting})
                names.add(name)
                places.add(setting.value)
        return models

    def _found(self, file: CatalogFile) -> Iterator[tuple[list[str], str, Setting]]:
        """The models that nobody listed, each with the names that it could take."""
        for folder, origin in file.folders:
            scan = scan_folder(folder)
            self._watched |= scan.folders
            for path in scan.models:
                stem = model_stem(path.name)
                entry = file.models.get(stem)
                if not entry or entry.path != path:
                    yield (
                        [stem, f"{path.parent.name}/{stem}", (path.parent / stem).as_posix()],
                        "path",
                        Setting(path, origin),
                    )
        for repo in self._store.pulled():
            yield [repo], "hf", Setting(repo, "llamaserve pull")

    def _name(self, model: str, listed: Catalog) -> str:
        """The name under which a command's MODEL is served."""
        if spec := listed.get(model):
            return spec.name
        path = Path(os.path.expanduser(model)).absolute()  # noqa: PTH111  (Path's raises for an unknown user)
        try:
            repo = None if stamp(path) else str(RepoRef.parse(model))
        except ValueError:
            repo = None
        if repo:
            if spec := listed.get(repo):
                return spec.name
            self._named[repo] = "hf", Setting(repo, "command line")
            return repo
        if not stamp(path) and path.suffix.lower() != ".gguf":
            return listed.find(model).name
        name = model_stem(path.name)
        if (spec := listed.get(name)) and spec.path and os.path.realpath(spec.path) == os.path.realpath(path):
            return spec.name
        if name in self._named and self._named[name][1].value != path:
            raise UnknownModel(f"Two files would both be served as {name!r}. Give them names in a catalog.")
        self._named[name] = "path", Setting(path, "command line")
        return name


def resolve(model: str | None, catalog_path: Path | None, store: Store) -> ModelSpec:
    """The model that a command's MODEL means: a name, a GGUF's path or a repo. None is the default."""
    source = CatalogSource(catalog_path, store, [model] if model else [])
    return source.current().find(source.extra_names[0] if model else None)
