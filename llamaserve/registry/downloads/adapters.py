"""Where each LoRA adapter's GGUF is, and how it gets there."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import file_version
from llamaserve.registry.child import run_in_child
from llamaserve.registry.downloads.pulled_list import PulledList
from llamaserve.registry.gguf_file import check_gguf

PEFT_FILES = "adapter_config.json", "adapter_model.safetensors"
FORMAT_VERSION = 1  # of a converted adapter


class AdapterStore:
    def __init__(self, cache_dir: Path, pulled_list: PulledList) -> None:
        self._cache_dir = cache_dir
        self._pulled_list = pulled_list

    def path(self, source: Path | str, base: Path) -> Path | None:
        """Where the GGUF is or will be. None for a repo that has not been downloaded."""
        original = self._original(source)
        if not original or not os.path.isdir(original):  # noqa: PTH112  (Path's can raise)
            return original
        versions = [file_version(original / name) for name in PEFT_FILES], file_version(base)
        pair, state = _digest(os.path.realpath(original), os.path.realpath(base)), _digest(versions)
        return self._cache_dir / "converted" / f"adapter-{pair}-{state}-v{FORMAT_VERSION}.gguf"

    def fetch(self, source: Path | str, base: Path, on_progress: Callable[[float], None]) -> None:
        if isinstance(source, str) and not self._original(source):
            found = run_in_child(
                "llamaserve.registry.downloads.hub:download_adapter", source, self._cache_dir, on_progress=on_progress
            )
            with self._pulled_list.edit() as contents:
                contents.models[source].companions["adapter"] = found
        original, path = self._original(source), self.path(source, base)
        assert original and path
        if path != original and not file_version(path):
            self._convert(source, original, base, path)
        check_gguf(path)

    def _original(self, source: Path | str) -> Path | None:
        if isinstance(source, Path):
            return source
        record = self._pulled_list.read().models.get(source)
        return path if record and (path := record.companions.get("adapter")) and file_version(path) else None

    def _convert(self, source: Path | str, folder: Path, base: Path, target: Path) -> None:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_name(".adapters.lock")):
                if not target.exists():
                    for outdated in target.parent.glob(f"{target.name.rsplit('-', 2)[0]}-*"):
                        outdated.unlink()
                    run_in_child("llamaserve.registry.convert.lora:convert_adapter", folder, base, target)
            if isinstance(source, str):
                with self._pulled_list.edit() as contents:
                    contents.use(source, target)
                    contents.ours[target] = None
        except OSError as error:
            raise ModelUnavailable(
                f"The adapter {source} can't be converted into {target.parent}: {error.strerror}. "
                "Make room there, or set LLAMASERVE_CACHE_DIR to another folder."
            ) from None


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
