"""Finds the GGUFs in the catalog's `folders`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from llamaserve.core.files import FileVersion, file_version
from llamaserve.registry.gguf_file import first_part, kind_of

_DEEPEST = 5  # LM Studio needs 2, and the Hub's cache 4


@dataclass
class Scan:
    models: list[Path] = field(default_factory=list)
    folders: dict[Path, FileVersion | None] = field(default_factory=dict)  # each changes when a file comes or goes


def scan_folder(root: Path) -> Scan:
    scan = Scan(folders={root: file_version(root)})
    seen = {os.path.realpath(root)}
    for parent, folders, files in os.walk(root, followlinks=True):
        here = Path(parent)
        below = sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        for name in below if len(here.relative_to(root).parts) < _DEEPEST else ():
            if (real := os.path.realpath(here / name)) not in seen:
                seen.add(real)
                folders.append(name)
                scan.folders[here / name] = file_version(here / name)
        scan.models += [here / name for name in sorted(files) if _is_model(here / name)]
    return scan


def _is_model(path: Path) -> bool:
    named = path.suffix.lower() == ".gguf" and not path.name.startswith(".") and path.name == first_part(path.name)
    return named and os.path.isfile(path) and kind_of(path) == "model"  # noqa: PTH113  (Path's can raise)
