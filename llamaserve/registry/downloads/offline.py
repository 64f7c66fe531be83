"""Decides whether part of a repo is enough for a model, when nothing says which other files the repo has.

A file that is not in the Hub's cache is unknown, not absent, unless the Hub's client has noted that the repo lacks it.
"""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from llamaserve.registry.convert.config import BertConfig, parse_config
from llamaserve.registry.downloads.quants import quant_of
from llamaserve.registry.repo import RepoRef

_DEFAULT_QUANT = "Q4_K_M"


def why_gguf_is_uncertain(ref: RepoRef, chosen: str) -> str | None:
    """Returns why the repo may have a better match than the cached `chosen`, or None if it can't have one."""
    is_certain = ref.file == chosen if ref.file else ref.quant or quant_of(chosen) == _DEFAULT_QUANT
    if is_certain:
        return None
    exact = RepoRef(ref.repo, ref.revision, file=chosen)
    return f"The Hub's cache has {chosen}, but the repo may have a better match. To use that file, name it: {exact}"


def unknown_sources(folder: Path, absent: Collection[str]) -> list[str]:
    """Returns the files that could change the conversion of `folder`, and are neither in it nor known to be absent."""
    return [
        name for name in _files_that_affect_conversion(folder) if name not in absent and not (folder / name).exists()
    ]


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
