"""Finds each model's files on disk, and downloads, converts, repairs and removes them."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.child import run_in_child
from llamaserve.registry.convert import (
    FORMAT_VERSION,
    PROJECTOR,
    Safetensors,
    convert,
    predates_sources,
    workspace_paths,
)
from llamaserve.registry.convert.refusals import leading_to_search
from llamaserve.registry.downloads.adapters import AdapterStore
from llamaserve.registry.downloads.companions import Role, beside, check_projector
from llamaserve.registry.downloads.pulled_list import PulledList, if_present
from llamaserve.registry.downloads.removal import (
    ModelInUse,
    Removal,
    bytes_of,
    files_to_delete,
    key_that_uses,
    remove_model,
)
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.repo import HubUnavailable, RepoRef, canonical_repo

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.2
_ROLES: tuple[Role, ...] = "projector", "head"

OnProgress = Callable[[Literal["downloading", "converting"], float], None]


class ModelStore:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir.expanduser().resolve()
        self.pulled_list = PulledList(self.cache_dir)
        self._adapters = AdapterStore(self.cache_dir, self.pulled_list)
        self._unchecked: set[str] = set()  # the repos that this process could not check, and serves as they are

    def files_if_weights_exist(self, spec: ModelSpec) -> ModelFiles | None:
        """Returns the model's files if its weights are on disk. It is quick, and never uses the network."""
        path = if_present(self._weights_path(spec))
        return self._collect_files(spec, path) if path else None

    def files_if_complete(self, spec: ModelSpec) -> ModelFiles | None:
        """Returns the model's files if all are on disk, draft model and adapters too, and no conversion is due."""
        if spec.hf and self._is_due_for_conversion(_repo_key(spec)):
            return None
        files = self.files_if_weights_exist(spec)
        if not files or len(files.adapters) < len(spec.adapters) or (_draft_model(spec) and not files.draft):
            return None
        return files if all(all(each.versions) for each in files.companions) else None

    def pulled(self) -> list[str]:
        """Returns the repos that were fetched whole and are still there."""
        return [repo for repo, record in self.pulled_list.read().models.items() if record.weights]

    def unfinished(self) -> dict[str, int]:
        """Returns the repos whose download or conversion has begun and not ended, with the bytes that it has left."""
        contents = self.pulled_list.read()
        begun = (repo for repo, record in contents.models.items() if not (record.weights or record.companions))
        return {repo: size for repo in begun if (size := bytes_of(files_to_delete(contents, repo)))}

    def missing_downloads(self, spec: ModelSpec) -> list[str]:
        """Returns the repos of the model, its draft model and its adapters that `fetch` would download."""
        models = filter(None, (spec, _draft_model(spec)))
        repos = [each.hf for each in models if each.hf and not self.files_if_weights_exist(each)]
        sources = (adapter.source for adapter in spec.adapters)
        return repos + [source for source in sources if isinstance(source, str) and not self._adapters.is_here(source)]

    def fetch_local(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """Checks the files of a model that has no missing downloads, and returns them. It never uses the network."""
        return self._check_and_fetch_extras(spec, on_progress)

    def fetch(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """Returns the model's files, downloaded and converted first if need be. A model on disk needs no network."""
        if spec.hf and not self.files_if_weights_exist(spec):
            try:
                self._download(_repo_key(spec), _auto_roles(spec), on_progress)
            except ModelUnavailable as error:
                if not self.files_if_weights_exist(spec):
                    raise
                log.warning("%s may lack its projector or MTP head for now: %s", spec.name, error.message)
        elif spec.hf and self._is_due_for_conversion(_repo_key(spec)):
            self._repair(_repo_key(spec), on_progress, log.warning)
        return self._check_and_fetch_extras(spec, on_progress)

    def fetch_projector(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """Fetches the projector of a model that was downloaded without it."""
        self._download(_repo_key(spec), [role for role in _auto_roles(spec) if role == "projector"], on_progress)
        return self._check_and_fetch_extras(spec, on_progress)

    def pull(self, spec: ModelSpec, on_progress: OnProgress, warn: Callable[[str], None] = log.warning) -> ModelFiles:
        """Fetches all that the model lacks, and repairs one that was made from part of its repo."""
        if spec.hf:
            self._repair(_repo_key(spec), on_progress, warn)
            self._download(_repo_key(spec), _auto_roles(spec), on_progress)
        draft = _draft_model(spec)
        if draft and draft.hf:
            self._repair(draft.hf, on_progress, warn)
        return self._check_and_fetch_extras(spec, on_progress)

    def check(self, spec: ModelSpec, files: ModelFiles) -> None:
        """Raises unless the weights, and any draft model or projector named by its path, are usable GGUFs."""
        check_gguf(files.path)
        if isinstance(spec.draft, Path) and files.draft:
            check_gguf(spec.draft)
        if isinstance(spec.projector, Path):
            check_projector(spec.projector)

    def users(self, spec: ModelSpec, entries: Iterable[ModelSpec]) -> dict[str, str]:
        """Returns the other entries that would lose a file with this model, each with the key that uses it."""
        contents = self.pulled_list.read()
        if _repo_key(spec) not in contents.models:
            return {}
        return self._find_users(spec, entries, _repo_key(spec), files_to_delete(contents, _repo_key(spec)))

    def remove(self, spec: ModelSpec, entries: Collection[ModelSpec] = (), *, force: bool = False) -> Removal:
        """Deletes a download. Unless it is forced, it refuses if another of `entries` would lose a file."""
        if spec.path:
            raise ModelUnavailable(
                f"{spec.path} is your own file. `rm` deletes only what llamaserve downloaded or made."
            )
        repo = _repo_key(spec)
        with self._lock_repo(repo), self.pulled_list.edit() as contents:
            if repo not in contents.models:
                others = f" These are: {', '.join(contents.models)}." if contents.models else ""
                raise ModelUnavailable(f"{spec.name} is not downloaded.{others}")
            if not force and (users := self.users(spec, entries)):
                raise ModelInUse(spec.name, users)
            files = contents.models[repo].files
            try:
                removal = remove_model(contents, repo)
            except PermissionError as error:
                raise ModelUnavailable(
                    f"{error.filename} can't be deleted: {error.strerror}. If the model is loaded, run "
                    f"`llamaserve stop {spec.name}` first. Otherwise, check the folder's permissions."
                ) from None
        return replace(removal, users=self._find_users(spec, entries, None, filter(Path.exists, files)))

    def _find_users(
        self, spec: ModelSpec, entries: Iterable[ModelSpec], repo: str | None, files: Iterable[Path]
    ) -> dict[str, str]:
        """Returns the other entries that name `repo` or use one of `files`, each with the key that does."""
        real = set(map(os.path.realpath, files))
        others = (entry for entry in entries if entry.name != spec.name)
        keys = {entry.name: key_that_uses(entry, self.files_if_weights_exist(entry), repo, real) for entry in others}
        return {name: key for name, key in keys.items() if key}

    @contextmanager
    def _lock_repo(self, repo: str, while_waiting: Callable[[], None] | None = None) -> Iterator[None]:
        """Holds the lock by which one process at a time fetches or removes a model.

        If the lock is taken, this waits and keeps calling `while_waiting`. Without that function, it raises.
        """
        lock = FileLock(self.cache_dir / "locks" / f"{hashlib.sha256(repo.encode()).hexdigest()[:16]}.lock")
        try:
            with _acquire(lock, while_waiting):
                yield
        except Timeout:
            raise ModelUnavailable(f"{repo} is being fetched right now. Stop that, or wait for it to end.") from None
        except OSError as error:
            raise ModelUnavailable(
                f"{error.filename or self.cache_dir} can't be changed: {error.strerror}. "
                "Check its room and permissions, or set LLAMASERVE_CACHE_DIR to another folder."
            ) from error

    def _weights_path(self, spec: ModelSpec) -> Path | None:
        return self.pulled_list.record(_repo_key(spec)).weights if spec.hf else spec.path

    def _is_due_for_conversion(self, repo: str) -> bool:
        return repo not in self._unchecked and self.pulled_list.record(repo).is_outdated

    def _collect_files(self, spec: ModelSpec, weights: Path) -> ModelFiles:
        """Returns the weights with the projector, the draft model or MTP head, and the adapters that are on disk."""

        def companion(role: Role) -> Path | None:
            if role not in _auto_roles(spec):
                return None
            if spec.path:
                return beside(role, weights)
            return if_present(self.pulled_list.record(_repo_key(spec)).companions.get(role))

        projector = spec.projector if isinstance(spec.projector, Path) else companion("projector")
        model = _draft_model(spec)
        draft = self._weights_path(model) if model else companion("head")
        adapters = filter(None, (self._adapters.path(adapter.source, weights) for adapter in spec.adapters))
        return replace(ModelFiles.of(weights, projector, draft), adapters=tuple(map(ModelFiles.of, adapters)))

    def _check_and_fetch_extras(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """Checks the weights, fetches any draft model and adapters, and returns all the model's files."""
        path = spec.path or self.pulled_list.record(_repo_key(spec)).gguf
        assert path
        self.check(spec, ModelFiles.of(path))
        if draft := _draft_model(spec):
            if not (draft.path or draft.hf):
                raise ModelUnavailable(
                    f"{spec.origins.get('draft', spec.name)}: `draft` names no model: {draft.name!r}. "
                    "Give a name from the catalog, a GGUF's path or a repo."
                )
            self.fetch(draft, on_progress)
        for adapter in spec.adapters:
            self._adapters.fetch(adapter.source, path, partial(on_progress, "downloading"))
        return self._collect_files(spec, path)

    def _repair(self, repo: str, on_progress: OnProgress, warn: Callable[[str], None]) -> None:
        """Brings a model on disk in line with all the files of its own commit, and with today's converter.

        While the Hub is out of reach, the model stays as it is.
        """
        record = self.pulled_list.record(repo)
        if not record.weights or (record.is_checked and not record.is_outdated):
            return
        try:
            self._download(repo, [role for role in _ROLES if role in record.companions], on_progress, repair=True)
        except HubUnavailable as error:
            self._unchecked.add(repo)
            warn(f"{repo} is used as it is on disk, since it could not be checked against its repo. {error.message}")

    def _download(self, repo: str, roles: list[Role], on_progress: OnProgress, *, repair: bool = False) -> None:
        """Downloads the weights and the companions of these roles unless they are on disk, and converts safetensors."""

        def is_needed() -> bool:
            record = self.pulled_list.record(repo)
            return repair or not record.weights or bool(record.missing_roles(roles))

        if not is_needed():
            return
        report = partial(on_progress, "downloading")
        with self._lock_repo(repo, partial(report, 0)), leading_to_search(RepoRef.parse(repo).repo):
            if not is_needed():  # the process that held the lock has fetched it
                return
            report(0)
            source: Safetensors | None = run_in_child(
                "llamaserve.registry.downloads.hub:download", repo, self.cache_dir, roles, repair, on_progress=report
            )
            if source:
                path = self._convert(repo, source, source.quant, on_progress)
                projector = self._convert(repo, source, PROJECTOR, on_progress) if source.has_vision else None
                with self.pulled_list.edit() as contents:
                    contents.set_weights(repo, path, is_checked=source.is_checked, converter=FORMAT_VERSION)
                    contents.models[repo].companions["projector"] = projector

    def _convert(self, repo: str, source: Safetensors, quant: str, on_progress: OnProgress) -> Path:
        owner, name = RepoRef.parse(repo).repo.split("/")
        version = f"{source.folder.name[:8]}-v{FORMAT_VERSION}"
        target = self.cache_dir / "converted" / f"{owner}--{name}-{quant}-{version}.gguf"
        self.pulled_list.claim(repo, target, *workspace_paths(target))  # a conversion that is killed leaves these
        on_progress("converting", 0)
        if predates_sources(target, source.files):  # it was made while some of them were missing
            target.unlink()
        convert(source.folder, target, quant, partial(on_progress, "converting"))
        return target


def _acquire(lock: BaseFileLock, while_waiting: Callable[[], None] | None) -> AbstractContextManager[object]:
    while while_waiting:
        with suppress(Timeout):
            return lock.acquire(_LOCK_POLL_SECONDS)
        while_waiting()
    return lock.acquire(blocking=False)


def _auto_roles(spec: ModelSpec) -> list[Role]:
    """Returns the roles of the companions that the entry leaves to llamaserve to find."""
    roles: list[Role] = ["projector"] if spec.projector == "auto" else []
    if spec.draft == "auto" and spec.speculation != "off":
        roles.append("head")
    return roles


def _draft_model(spec: ModelSpec) -> ModelSpec | None:
    """Returns an entry for the draft model that this one names. An unknown name has neither `path` nor `hf`."""
    if spec.draft in ("auto", "none") or spec.speculation == "off":
        return None
    source = {"path": spec.draft} if isinstance(spec.draft, Path) else {"hf": canonical_repo(spec.draft)}
    return ModelSpec(name=str(spec.draft), projector="none", draft="none").model_copy(update=source)


def _repo_key(spec: ModelSpec) -> str:
    return str(RepoRef.parse(spec.hf or ""))
