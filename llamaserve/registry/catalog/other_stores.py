"""Finds the models that Ollama and LM Studio have downloaded, to tell the user how to serve them."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from llamaserve.registry.catalog.folders import scan_folder
from llamaserve.registry.catalog.ollama_store import find_store, scan_store


def store_hints(listed: Iterable[Path]) -> Iterator[str]:
    """Yields a hint for each store that holds models and is not within the `listed` folders."""
    covered = {Path(os.path.realpath(folder)) for folder in listed}
    for program, folder in _usual_places():
        real = Path(os.path.realpath(folder))
        if covered & {real, *real.parents}:
            continue
        covered.add(real)
        store = find_store(folder)
        count = len(scan_store(store) if store else scan_folder(folder))
        if count:
            quoted = str(folder).replace("'", "''")
            yield (
                f"{program} has {count} {'model' if count == 1 else 'models'} on this machine. To serve them in "
                f"place, run `llamaserve catalog --edit` and add this line: folders: ['{quoted}']"
            )


def _usual_places() -> Iterator[tuple[str, Path]]:
    """Yields each program's name with a folder where it may keep its models."""
    home = Path(os.path.expanduser("~"))
    if own := os.environ.get("OLLAMA_MODELS"):
        yield "Ollama", Path(own)
    yield "Ollama", home / ".ollama/models"
    yield "Ollama", Path("/usr/share/ollama/.ollama/models")  # of its service on Linux
    yield "LM Studio", home / ".lmstudio/models"
    yield "LM Studio", home / ".cache/lm-studio/models"
