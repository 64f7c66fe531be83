"""Reads the two keys that hold more than texts: `adapters` and `template_vars`."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

from llamaserve.core.model.spec import Adapter
from llamaserve.registry.catalog.names import did_you_mean
from llamaserve.registry.catalog.values import read_path
from llamaserve.registry.catalog.yaml_tree import Node
from llamaserve.registry.repo import RepoRef

_ADAPTER_KEYS = "path", "hf", "scale"
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def read_adapters(node: Node, folder: Path) -> tuple[Adapter, ...]:
    if isinstance(node.value, str) and node.value.lower() in ("none", "off", "no", "false"):
        return ()
    return tuple(_adapter(item, folder) for item in (node.value if isinstance(node.value, list) else [node]))


def read_template_vars(node: Node) -> dict[str, object]:
    return {name: _typed(item) for name, item in node.mapping("`template_vars`", "language: French").items()}


def _adapter(item: Node, folder: Path) -> Adapter:
    keys = {"path": item} if isinstance(item.value, str) else item.mapping("An adapter", "path: ./adapter.gguf")
    for key, node in keys.items():
        if key not in _ADAPTER_KEYS:
            hint = did_you_mean(key, _ADAPTER_KEYS) or f" The keys are: {', '.join(_ADAPTER_KEYS)}."
            raise node.error(f"Unknown key {key[:100]!r} in an adapter.{hint}")
        if not isinstance(node.value, str | None):
            raise node.error(f"An adapter's `{key}` takes one value.")
    texts = {key: node.value for key, node in keys.items() if isinstance(node.value, str) and node.value}
    if ("path" in texts) == ("hf" in texts):
        raise item.error("An adapter needs one `path` or one `hf`, as in `{path: ./adapter.gguf, scale: 0.8}`.")
    try:
        source = str(RepoRef.parse(texts["hf"])) if "hf" in texts else _path_or_repo(texts["path"], folder)
    except ValueError as error:
        raise item.error(f"An adapter can't be {(texts.get('hf') or texts['path'])[:100]!r}: {error}.") from None
    try:
        return Adapter(source=source, scale=float(texts.get("scale", "1").replace(",", ".")))
    except ValueError:
        raise keys["scale"].error(
            f"`scale` can't be {texts['scale'][:100]!r}: expected a number such as 0.8."
        ) from None


def _path_or_repo(text: str, folder: Path) -> Path | str:
    """`owner/repo` reads as a path too, so a folder of that name comes first."""
    if not os.path.exists(folder / text.partition("/")[0]) and not text.startswith("/"):  # noqa: PTH110  (Path's can raise)
        with suppress(ValueError):
            return str(RepoRef.parse(text))
    return read_path(text, folder)


def _typed(node: Node) -> object:
    """A template takes any text for true, so words and numbers without quotes get their types."""
    match node.value:
        case list(items):
            return list(map(_typed, items))
        case dict(keys):
            return {name: _typed(item) for name, item in keys.items()}
        case str(text) if not node.style:
            if (number := _NUMBER.fullmatch(text)) and math.isfinite(float(text)):
                return float(text) if any(number.groups()) else int(text)
            return _WORDS.get(text.lower(), text)
    return node.value
