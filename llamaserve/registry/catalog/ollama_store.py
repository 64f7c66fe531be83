"""Reads the models that Ollama has stored. Nothing here writes."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from llamaserve.core.events import Notice
from llamaserve.core.files import FileVersion, file_version
from llamaserve.core.model.spec import Adapter
from llamaserve.core.requests import Message
from llamaserve.core.sampling import Sampling
from llamaserve.core.text import one_line
from llamaserve.registry.catalog.entry import Setting, Written, make_spec

log = logging.getLogger(__name__)

_KEYS = {"num_ctx": "context", "num_predict": "max_tokens", "num_gpu": "gpu_layers", "stop": "stop", "seed": "seed"}
_KEYS |= {name: f"sampling.{name}" for name in Sampling.model_fields}
# These tune Ollama's own engine, and change no reply here.
_HARMLESS = "num_keep", "num_thread", "num_batch", "use_mmap", "use_mlock", "main_gpu", "low_vram", "numa", "f16_kv"
_LEFT_TO_US = {"num_ctx": (0,), "num_predict": (-1, -2), "num_gpu": (-1,), "seed": (-1,)}
# Each built-in template, with a pattern that finds its markers in one of Ollama's. The first match wins.
_FORMATS = {
    "chatml": r"<\|im_start\|>assistant\n",
    "llama3": r"<\|start_header_id\|>",
    "gemma": r"<start_of_turn>",
    "llama2": r"<<SYS>>",
    "mistral": r"\[/INST\]",
    "alpaca": r"### Instruction:",
    "vicuna": r"\bASSISTANT:",
}
_LARGEST_TEXT = 2**22
_PARAMETERS, _MESSAGES = TypeAdapter(dict[str, Any]), TypeAdapter(tuple[Message, ...])


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern="^sha256[:-][0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None


@dataclass
class OllamaScan:
    models: dict[str, Written] = field(default_factory=dict)
    watched: dict[Path, FileVersion | None] = field(default_factory=dict)


def find_store(folder: Path) -> Path | None:
    """People name `~/.ollama` as often as the `models` in it."""
    places = folder, folder / "models"
    return next((each for each in places if all(os.path.isdir(each / part) for part in ("manifests", "blobs"))), None)  # noqa: PTH112


def scan_store(store: Path) -> OllamaScan:
    scan, root = OllamaScan(), store / "manifests"
    for parent, folders, files in os.walk(root):
        folders.sort()
        here = Path(parent)
        scan.watched[here] = file_version(here)
        for path in (here / name for name in sorted(files) if not name.startswith(".")):
            if len(parts := path.relative_to(root).parts) != 4:
                continue
            scan.watched[path] = file_version(path)
            try:
                if written := _read_model(path, store / "blobs"):
                    scan.models[_name(*parts)] = written
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else "it is damaged, or of a newer kind"
                log.warning("Ollama's model %s is left out: %s. Its manifest is %s.", _name(*parts), reason, path)
    return scan


def _name(host: str, namespace: str, model: str, tag: str) -> str:
    return one_line(re.sub(r"^registry\.ollama\.ai/(library/)?", "", f"{host}/{namespace}/{model}:{tag}"))


def _read_model(manifest: Path, blobs: Path) -> Written:
    """Nothing for a model without a GGUF, such as one that runs in Ollama's cloud."""
    files: dict[str, list[Path]] = {}
    for layer in _Manifest.model_validate_json(_read(manifest)).layers or ():
        files.setdefault(layer.media_type.rpartition(".")[2], []).append(blobs / layer.digest.replace(":", "-"))
    if "model" not in files:
        return {}
    values: dict[str, object] = {"path": files["model"][0]}
    if "projector" in files:
        values["projector"] = files["projector"][0]
    if "adapter" in files:
        values["adapters"] = tuple(Adapter(source=path) for path in files["adapter"])
    if "system" in files:
        values["system"] = _read(files["system"][-1]).decode(errors="replace") or None
    if "template" in files:
        values["fallback_template"] = _format_of(_read(files["template"][-1]).decode(errors="replace"))
    if "messages" in files:
        values["examples"] = _MESSAGES.validate_json(_read(files["messages"][-1]))
    if "params" in files:
        values |= _parameters(_PARAMETERS.validate_json(_read(files["params"][-1])))
    return {key: Setting(value, str(manifest)) for key, value in values.items()}


def _format_of(template: str) -> str | None:
    """Returns the built-in template that has the same format as one in Go's syntax, or "unknown".

    A template with no text of its own, such as `{{ .Prompt }}`, is a base model's, and gives None.
    """
    own_text = re.sub(r"\{\{[^{}]*\}\}", "", template)
    if not own_text.strip():
        return None
    return next((name for name, pattern in _FORMATS.items() if re.search(pattern, own_text)), "unknown")


def _parameters(parameters: dict[str, Any]) -> Iterator[tuple[str, object]]:
    notices = []
    for name, value in parameters.items():
        if name in _HARMLESS or value in _LEFT_TO_US.get(name, ()):
            continue
        if name in _KEYS and _is_valid(_KEYS[name], value):
            yield _KEYS[name], value
        else:
            why = "its value is out of range here" if name in _KEYS else "this server has no such setting"
            notices.append(Notice("ignored_field", f"The Modelfile's `PARAMETER {name[:60]}` is not applied: {why}."))
    yield "notices", tuple(notices)


def _is_valid(key: str, value: object) -> bool:
    try:
        make_spec("", {key: Setting(value, "")})
    except ValidationError:
        return False
    return True


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_LARGEST_TEXT)
