"""Finds, downloads and converts LoRA adapters. A source is a GGUF's path, a PEFT folder or a repo."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from llamaserve.core.files import file_version
from llamaserve.registry.child import run_in_child
from llamaserve.registry.convert import build_once, workspace_paths
from llamaserve.registry.downloads.pulled_list import PulledList, if_present
from llamaserve.registry.gguf_file import check_gguf

PEFT_FILES = "adapter_config.json", "adapter_model.safetensors"
FORMAT_VERSION = 1  # of a converted adapter


class AdapterStore:
    def __init__(self, cache_dir: Path, pulled_list: PulledList) -> None:
        self._cache_dir = cache_dir
        self._pulled_list = pulled_list

    def path(self, source: Path | str, base: Path) -> Path | None:
        """Returns where the adapter's GGUF is or will be, or None for a repo that has not been downloaded."""
        original = self._local_source(source)
        if not original or not os.path.isdir(original):  # noqa: PTH112  (Path's can raise)
            return original
        versions = [file_version(original / name) for name in PEFT_FILES], file_version(base)
        paths = _digest(os.path.realpath(original), os.path.realpath(base))
        return self._cache_dir / "converted" / f"adapter-{paths}-{_digest(versions)}-v{FORMAT_VERSION}.gguf"

    def is_here(self, repo: str) -> bool:
        return bool(self._local_source(repo))

    def fetch(self, source: Path | str, base: Path, on_progress: Callable[[float], None]) -> None:
        """Downloads the adapter and converts it for the model `base`, as far as either is needed."""
        if isinstance(source, str) and not self._local_source(source):
            target = "llamaserve.registry.downloads.hub:download_adapter"
            run_in_child(target, source, self._cache_dir, on_progress=on_progress)
        original, path = self._local_source(source), self.path(source, base)
        assert original and path
        if path != original and not file_version(path):
            self._convert(source, original, base, path)
        check_gguf(path)

    def _local_source(self, source: Path | str) -> Path | None:
        """Returns the GGUF or the PEFT folder on disk, or None for a repo that has not been downloaded."""
        if isinstance(source, Path):
            return source
        return if_present(self._pulled_list.record(source).companions.get("adapter"))

    def _convert(self, source: Path | str, folder: Path, base: Path, target: Path) -> None:
        """Converts a PEFT folder, and deletes earlier conversions of it for the same model."""
        if isinstance(source, str):
            self._pulled_list.claim(source, target, *workspace_paths(target))

        def write(output: Path) -> None:
            for outdated in target.parent.glob(f"{target.name.rsplit('-', 2)[0]}-*"):
                outdated.unlink(missing_ok=True)
            run_in_child("llamaserve.registry.convert.lora:convert_adapter", folder, base, output)

        build_once(target, write)


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
