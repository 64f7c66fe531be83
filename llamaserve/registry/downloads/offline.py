"""Decides whether part of a repo is enough for a model, when nothing says which other files the repo has.

A file that is not in the Hub's cache is unknown, not absent, unless the Hub's client has noted that the repo lacks it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamaserve.registry.convert.config import BertConfig, parse_config
from llamaserve.registry.downloads.hub_cache import RepoSnapshot
from llamaserve.registry.downloads.pairing import name_of_file
from llamaserve.registry.downloads.quants import quant_of
from llamaserve.registry.repo import HubUnavailable, RepoRef

_DEFAULT_QUANT = "Q4_K_M"


def check_weights_are_certain(snapshot: RepoSnapshot, chosen: str) -> None:
    """Raises if the repo may have a better GGUF than the cached `chosen`, or a file that would change a conversion."""
    ref = snapshot.ref
    if not chosen.lower().endswith(".gguf"):
        absent = snapshot.absent_files()
        snapshot.check_cached(name for name in _files_that_affect_conversion(snapshot.folder) if name not in absent)
        return
    is_certain = ref.file == chosen if ref.file else ref.quant or quant_of(chosen) == _DEFAULT_QUANT
    if not is_certain:
        raise HubUnavailable(
            f"{snapshot.outage} The Hub's cache has {chosen}, but the repo may have a better match. "
            f"To use that file, name it: {RepoRef(ref.repo, ref.revision, file=chosen)}"
        )


def is_companion_certain(snapshot: RepoSnapshot, model: str, companion: str | None) -> bool:
    """Returns whether the choice of a companion, or of none, is certain without the Hub."""
    if not companion:
        return snapshot.is_complete
    if snapshot.is_complete:
        return (snapshot.folder / companion).exists()
    name, own = name_of_file(companion), name_of_file(model)
    return not name.words or name.is_related(own)  # another name may be that of a model that the cache lacks


def _files_that_affect_conversion(folder: Path) -> Iterator[str]:
    yield from ("tokenizer.json", "tokenizer_config.json")
    yield from sorted(set(_read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()))
    config = parse_config(_read_json(folder / "config.json"))
    if not isinstance(config, BertConfig):
        yield "generation_config.json"
        is_inline = _read_json(folder / "tokenizer_config.json").get("chat_template")
        if not is_inline and not (folder / "chat_template.json").exists():
            yield "chat_template.jinja"
    elif not config.reranks:
        yield from ("modules.json", "config_sentence_transformers.json")
        modules = _read_json(folder / "modules.json")
        yield from (f"{module['path']}/config.json" for module in modules if module["type"].endswith("Pooling"))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
