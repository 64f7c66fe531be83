"""Where each model's GGUF is, and how it gets there."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.child import run_in_child
from llamaserve.registry.convert import FORMAT_VERSION, convert
from llamaserve.registry.downloads.pulled_list import PulledList, Record
from llamaserve.registry.downloads.removal import Removal, remove_model
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.repo import RepoRef

OnProgress = Callable[[Literal["downloading", "converting"], float], None]


class ModelStore:
    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir.expanduser().resolve()
        self.pulled_list = PulledList(self.cache_dir)

    def local_files(self, spec: ModelSpec) -> ModelFiles | None:
        """The model's files, if all are on disk. Quick, and never uses the network."""
        if spec.path:
            return _if_present(spec.path)
        record = self.pulled_list.read().models.get(_repo(spec), Record())
        return _if_present(record.gguf) if record.converter in (None, FORMAT_VERSION) else None

    def pulled(self) -> list[str]:
        """The repos that were fetched whole and are still there."""
        return [repo for repo, record in self.pulled_list.read().models.items() if _if_present(record.gguf)]

    def fetch(self, spec: ModelSpec, on_progress: OnProgress) -> ModelFiles:
        """The model's files, downloaded and converted first if need be."""
        files = ModelFiles.of(spec.path) if spec.path else self.local_files(spec)
        if not files:
            with self._changing(_repo(spec), wait=True):
                files = self.local_files(spec) or ModelFiles.of(self._pull(_repo(spec), on_progress))
        check_gguf(files.path)
        return files

    def remove(self, spec: ModelSpec) -> Removal:
        if spec.path:
            raise ModelUnavailable(
                f"{spec.path} is your own file. `rm` deletes only what llamaserve downloaded or made."
            )
        with self._changing(_repo(spec), wait=False), self.pulled_list.edit() as contents:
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
    def _changing(self, repo: str, *, wait: bool) -> Iterator[None]:
        """One process at a time fetches or removes a model."""
        lock = self.cache_dir / "locks" / f"{hashlib.sha256(repo.encode()).hexdigest()[:16]}.lock"
        try:
            with FileLock(lock, blocking=wait):
                yield
        except Timeout:
            raise ModelUnavailable(f"{repo} is being fetched right now. Stop that, or wait for it to end.") from None
        except OSError as error:
            raise ModelUnavailable(
                f"{error.filename or self.cache_dir} can't be changed: {error.strerror}. "
                "Check its room and permissions, or set LLAMASERVE_CACHE_DIR to another folder."
            ) from error

    def _pull(self, repo: str, on_progress: OnProgress) -> Path:
        on_progress("downloading", 0)
        report = partial(on_progress, "downloading")
        source, quant = run_in_child(
            "llamaserve.registry.downloads.hub:download", repo, self.cache_dir, on_progress=report
        )
        path: Path = self._convert(repo, source, quant, on_progress) if quant else source
        check_gguf(path)
        with self.pulled_list.edit() as contents:
            record = contents.models[repo]
            record.gguf, record.converter = path, FORMAT_VERSION if quant else None
        return path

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


def _repo(spec: ModelSpec) -> str:
    return str(RepoRef.parse(spec.hf or ""))


def _if_present(path: Path | None) -> ModelFiles | None:
    files = ModelFiles.of(path) if path else None
    return files if files and all(files.versions) else None
