"""Where each model's GGUF is, and how it gets there."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.wire import ByteFraction
from llamaserve.registry.child import run_in_child
from llamaserve.registry.convert import FORMAT_VERSION, PROJECTOR, convert, sees
from llamaserve.registry.downloads.adapters import AdapterStore
from llamaserve.registry.downloads.companions import Role, beside, check_projector
from llamaserve.registry.downloads.pulled_list import PulledList, Record
from llamaserve.registry.downloads.removal import Removal, remove_model
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.repo import RepoRef

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.2

OnProgress = Callable[[Literal["downloading", "converting"], float], None]


class ModelStore:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir.expanduser().resolve()
        self.pulled_list = PulledList(self.cache_dir)
        self._adapters = AdapterStore(self.cache_dir, self.pulled_list)

    def local_files(self, spec: ModelSpec) -> ModelFiles | None:
        """The model's files, if its weights are on disk. Quick, and never uses the network."""
        path = spec.path or self._weights(_repo(spec))
        return self._files(spec, path) if path and _is_present(path) else None

    def whole_files(self, spec: ModelSpec) -> ModelFiles | None:
        """As `local_files`, but only if its draft model and its adapters are on disk too."""
        files = self.local_files(spec)
        if not files or len(files.adapters) < len(spec.adapters) or (_draft_model(spec) and not files.draft):
            return None
        return files if all(all(each.versions) for each in files.companions) else None

    def pulled(self) -> list[str]:
        """The repos that were fetched whole and are still there."""
        return [repo for repo, record in self.pulled_list.read().models.items() if _is_present(record.gguf)]

    def fetch(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """The model's files, downloaded and converted first if need be. A model that is on disk needs no network."""
        if spec.hf and not self.local_files(spec):
            try:
                self._pull(spec, on_progress)
            except ModelUnavailable as error:
                if not self.local_files(spec):
                    raise
                log.warning("%s runs without any projector or MTP head for now: %s", spec.name, error.message)
        return self._checked_files(spec, on_progress)

    def pull(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """Fetches all that the model lacks, such as the projector of one that was downloaded without it."""
        if spec.hf:
            self._pull(spec, on_progress)
        return self._checked_files(spec, on_progress)

    def check(self, spec: ModelSpec, files: ModelFiles) -> None:
        check_gguf(files.path)
        if isinstance(spec.draft, Path) and files.draft:
            check_gguf(spec.draft)
        if isinstance(spec.projector, Path):
            check_projector(spec.projector)

    def remove(self, spec: ModelSpec) -> Removal:
        if spec.path:
            raise ModelUnavailable(
                f"{spec.path} is your own file. `rm` deletes only what llamaserve downloaded or made."
            )
        with self._changing(_repo(spec)), self.pulled_list.edit() as contents:
            if _repo(spec) not in contents.models:
                held = f" These are: {', '.join(contents.models)}." if contents.models else ""
                raise ModelUnavailable(f"{spec.name} is not downloaded.{held}")
            try:
                return remove_model(contents, _repo(spec))
            except PermissionError as error:
                raise ModelUnavailable(
                    f"{error.filename} can't be deleted: {error.strerror}. If the model is loaded, run "
                    f"`llamaserve stop {spec.name}` first. Otherwise, check the folder's permissions."
                ) from None

    @contextmanager
    def _changing(self, repo: str, while_waiting: Callable[[], None] | None = None) -> Iterator[None]:
        """One process at a time fetches or removes a model. The others wait if they have something to call."""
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

    def _record(self, repo: str) -> Record:
        return self.pulled_list.read().models.get(repo, Record())

    def _weights(self, repo: str) -> Path | None:
        record = self._record(repo)
        return record.gguf if record.converter in (None, FORMAT_VERSION) and _is_present(record.gguf) else None

    def _files(self, spec: ModelSpec, weights: Path) -> ModelFiles:
        def companion(role: Role) -> Path | None:
            if role not in _automatic(spec):
                return None
            if spec.path:
                return beside(role, weights)
            return path if _is_present(path := self._record(_repo(spec)).companions.get(role)) else None

        projector = spec.projector if isinstance(spec.projector, Path) else companion("projector")
        model = _draft_model(spec)
        draft = model.path or self._weights(model.hf or "") if model else companion("head")
        adapters = filter(None, (self._adapters.path(adapter.source, weights) for adapter in spec.adapters))
        return replace(ModelFiles.of(weights, projector, draft), adapters=tuple(map(ModelFiles.of, adapters)))

    def _checked_files(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        path = spec.path or self._record(_repo(spec)).gguf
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
        return self._files(spec, path)

    def _pull(self, spec: ModelSpec, on_progress: OnProgress) -> None:
        repo = _repo(spec)
        if self._weights(repo) and not self._lacking(spec):
            return
        with self._changing(repo, partial(on_progress, "downloading", 0)):
            # A converted model's projector is made with its weights.
            if not self._weights(repo) or (self._record(repo).converter and self._lacking(spec)):
                self._pull_weights(repo, on_progress)
            if roles := self._lacking(spec):
                found = run_in_child(
                    "llamaserve.registry.downloads.hub:download_companions",
                    repo,
                    self.cache_dir,
                    self._record(repo).gguf,
                    roles,
                    # Most repos have none, so the weights' bar stays full until there are more bytes to fetch.
                    on_progress=lambda done: on_progress("downloading", done if isinstance(done, ByteFraction) else 1),
                )
                with self.pulled_list.edit() as contents:
                    contents.models[repo].companions |= found

    def _lacking(self, spec: ModelSpec) -> list[Role]:
        """The roles whose file has gone, or was never looked for."""
        record = self._record(_repo(spec))
        gone = {role for role, path in record.companions.items() if path and not path.exists()}
        return [
            role for role in _automatic(spec) if role in gone or not (role in record.companions or record.converter)
        ]

    def _pull_weights(self, repo: str, on_progress: OnProgress) -> None:
        on_progress("downloading", 0)
        report = partial(on_progress, "downloading")
        source, quant = run_in_child(
            "llamaserve.registry.downloads.hub:download", repo, self.cache_dir, on_progress=report
        )
        companions: dict[str, Path | None] = {}
        path = self._convert(repo, source, quant, on_progress) if quant else source
        if quant:
            companions["projector"] = self._convert(repo, source, PROJECTOR, on_progress) if sees(source) else None
        check_gguf(path)
        with self.pulled_list.edit() as contents:
            record = contents.models[repo]
            record.gguf, record.converter, record.companions = path, FORMAT_VERSION if quant else None, companions

    def _convert(self, repo: str, snapshot: Path, quant: str, on_progress: OnProgress) -> Path:
        owner, name = RepoRef.parse(repo).repo.split("/")
        version = f"{snapshot.name[:8]}-v{FORMAT_VERSION}"
        target = self.cache_dir / "converted" / f"{owner}--{name}-{quant}-{version}.gguf"
        workspace = f".{target.name}.converting"  # stays behind when a conversion is killed
        with self.pulled_list.edit() as contents:
            for path in (target, target.with_name(workspace), target.with_name(f"{workspace}.lock")):
                contents.use(repo, path)
                contents.ours[path] = None
        on_progress("converting", 0)
        convert(snapshot, target, quant, partial(on_progress, "converting"))
        return target


def _acquire(lock: BaseFileLock, while_waiting: Callable[[], None] | None) -> AbstractContextManager[object]:
    while while_waiting:
        with suppress(Timeout):
            return lock.acquire(_LOCK_POLL_SECONDS)
        while_waiting()
    return lock.acquire(blocking=False)


def _automatic(spec: ModelSpec) -> list[Role]:
    is_wanted: dict[Role, bool] = {
        "projector": spec.projector == "auto",
        "head": spec.draft == "auto" and spec.speculation != "off",
    }
    return [role for role, wanted in is_wanted.items() if wanted]


def _draft_model(spec: ModelSpec) -> ModelSpec | None:
    if spec.draft in ("auto", "none") or spec.speculation == "off":
        return None
    bare = ModelSpec(name=str(spec.draft), projector="none", draft="none")
    if isinstance(spec.draft, Path):
        return bare.model_copy(update={"path": spec.draft})
    with suppress(ValueError):
        return bare.model_copy(update={"hf": str(RepoRef.parse(spec.draft))})
    return bare  # an unknown name


def _repo(spec: ModelSpec) -> str:
    return str(RepoRef.parse(spec.hf or ""))


def _is_present(path: Path | None) -> bool:
    return path is not None and all(ModelFiles.of(path).versions)
