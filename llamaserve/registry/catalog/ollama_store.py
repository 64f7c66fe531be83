"""Reads the models that Ollama has stored. Nothing here writes."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from llamaserve.core.events import Notice
from llamaserve.core.model.spec import Adapter, ModelSpec
from llamaserve.core.requests import Message
from llamaserve.core.sampling import Sampling
from llamaserve.core.text import one_line
from llamaserve.registry.catalog.entry import Setting, SettingsByKey
from llamaserve.registry.search_words import OLLAMA_HOST, search_command

log = logging.getLogger(__name__)

# A name in the newer tree wins. The older one may keep another file under it, for a way back to an older Ollama.
_TREES = "manifests", "manifests-v2"
# Best first. A GGUF for `ggml` may be in Ollama's own format, and `mlx` has safetensors.
_RUNNERS = "llamacpp", "ggml"
_ROLLBACK_NAME = re.compile("llamacpp/[0-9a-f]{64}")  # a second name, so that an older Ollama keeps a converted model
# The catalog key for each parameter of a Modelfile.
_KEYS = {"num_ctx": "context", "num_predict": "max_tokens", "num_gpu": "gpu_layers", "stop": "stop", "seed": "seed"}
_KEYS |= {name: f"sampling.{name}" for name in Sampling.model_fields}
# These only tune how Ollama runs a model, and change no reply here.
_HARMLESS = "num_keep", "num_thread", "num_batch", "use_mmap", "use_mlock", "main_gpu", "low_vram", "numa", "f16_kv"
# The values by which a Modelfile leaves a parameter to the server.
_UNSET_VALUES = {"num_ctx": (0,), "num_predict": (-1, -2), "num_gpu": (-1,), "seed": (-1,)}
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
_MAX_TEXT_BYTES = 2**22  # chosen by hand, far above any real manifest or template
_PARAMETERS = TypeAdapter(dict[str, Any])
_MESSAGES = TypeAdapter(tuple[Message, ...])


Digest = Annotated[str, Field(pattern="^sha256[:-][0-9a-f]{64}$")]
Watch = Callable[[Path], None]
Layers = dict[str, list[Path]]  # the blobs by their kind, such as "model"


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: Digest


class _Manifest(BaseModel):
    """A model's layers, or a list with a manifest for each runner. In a list, one may be only a blob's digest."""

    layers: list[_Layer] | None = None
    manifests: list[Self] | None = None
    runner: str = ""
    digest: Digest | None = None


class _NoGguf(Exception):
    """The model is on disk, but only for a runner of another kind."""


def find_store(folder: Path) -> Path | None:
    """Returns Ollama's store if it is this folder or its `models`, since people name `~/.ollama` just as often."""
    places = (each for each in (folder, folder / "models") if os.path.isdir(each / "blobs"))
    return next((each for each in places if any(os.path.isdir(each / tree) for tree in _TREES)), None)


def scan_store(store: Path, watch: Watch = lambda _: None) -> dict[str, SettingsByKey]:
    """Returns the store's models by Ollama's names, and calls `watch` on what it reads. A damaged model is left out."""
    manifests = {name: path for tree in _TREES for name, path in _named_manifests(store / tree, watch)}
    models = {}
    for name, path in manifests.items():
        try:
            if layers := _choose_layers(path, store / "blobs", watch):
                models[name] = _read_model(path, layers)
        except _NoGguf:
            log.warning("Ollama's model %s is left out: it has no GGUF. `%s` finds one.", name, search_command(name))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is damaged, or of a newer kind"
            log.warning("Ollama's model %s is left out: %s. Its manifest is %s.", name, reason, path)
    return models


def _named_manifests(root: Path, watch: Watch) -> Iterator[tuple[str, Path]]:
    """Yields each model's name in one tree with its manifest. As in Ollama, a link whose blob has gone is no model."""
    watch(root)
    for parent, folders, files in os.walk(root):
        folders.sort()
        here = Path(parent)
        watch(here)
        for path in (here / name for name in sorted(files) if not name.startswith(".")):
            parts = path.relative_to(root).parts  # host, namespace, model and tag
            watch(path)
            if len(parts) == 4 and os.path.exists(path) and not _ROLLBACK_NAME.fullmatch("/".join(parts[2:])):
                yield one_line(OLLAMA_HOST.sub("", "{}/{}/{}:{}".format(unquote(parts[0]), *parts[1:]))), path


def _choose_layers(path: Path, blobs: Path, watch: Watch) -> Layers | None:
    """Returns the layers of the manifest, or of the best one in its list. None is a model in Ollama's cloud."""
    manifest = _Manifest.model_validate_json(_read_start(path))
    if not manifest.manifests:
        layers = _layers_of(manifest, blobs)
        if "tensor" in layers and "model" not in layers:
            raise _NoGguf
        return layers if "model" in layers else None
    for child in (each for runner in _RUNNERS for each in manifest.manifests if each.runner.lower() == runner):
        if child.digest and not child.layers:
            own = _blob(child.digest, blobs)
            watch(own)
            if not os.path.exists(own):  # a pull takes only the one for its own machine
                continue
            child = _Manifest.model_validate_json(_read_start(own))
        layers = _layers_of(child, blobs)
        if "model" in layers and os.path.exists(layers["model"][0]):
            return layers
    raise _NoGguf


def _layers_of(manifest: _Manifest, blobs: Path) -> Layers:
    layers: Layers = {}
    for layer in manifest.layers or ():
        layers.setdefault(layer.media_type.rpartition(".")[2], []).append(_blob(layer.digest, blobs))
    return layers


def _blob(digest: str, blobs: Path) -> Path:
    return blobs / digest.replace(":", "-")


def _read_model(manifest: Path, files: Layers) -> SettingsByKey:
    values: dict[str, object] = {"path": files["model"][0]}
    if "projector" in files:
        values["projector"] = files["projector"][0]
    if "adapter" in files:
        values["adapters"] = tuple(Adapter(source=path) for path in files["adapter"])
    if "system" in files:
        values["system"] = _read_start(files["system"][-1]).decode(errors="replace") or None
    if "template" in files:
        values["fallback_template"] = _match_template(_read_start(files["template"][-1]).decode(errors="replace"))
    if "messages" in files:
        values["examples"] = _MESSAGES.validate_json(_read_start(files["messages"][-1]))
    if "params" in files:
        values |= _translate_parameters(_PARAMETERS.validate_json(_read_start(files["params"][-1])))
    return {key: Setting(value, str(manifest)) for key, value in values.items()}


def _match_template(template: str) -> str | None:
    """Returns the built-in template that has the same format as one in Go's syntax, or "unknown".

    A template with no text of its own, such as `{{ .Prompt }}`, is a base model's, and gives None.
    """
    own_text = re.sub(r"\{\{[^{}]*\}\}", "", template)
    if not own_text.strip():
        return None
    return next((name for name, pattern in _FORMATS.items() if re.search(pattern, own_text)), "unknown")


def _translate_parameters(parameters: dict[str, Any]) -> dict[str, object]:
    """Returns a Modelfile's parameters by catalog key, with a notice for each that can't be applied."""
    values: dict[str, object] = {}
    notices = []
    for name, value in parameters.items():
        if name in _HARMLESS or value in _UNSET_VALUES.get(name, ()):
            continue
        try:
            fields: Any = {"sampling": {name: value}} if name in Sampling.model_fields else {_KEYS[name]: value}
            values[_KEYS[name]] = attrgetter(_KEYS[name])(ModelSpec(name="", **fields))
        except (KeyError, ValidationError):
            why = "its value is out of range here" if name in _KEYS else "this server has no such setting"
            notices.append(Notice("ignored_field", f"The Modelfile's `PARAMETER {name[:60]}` is not applied: {why}."))
    return values | {"notices": tuple(notices)}


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_TEXT_BYTES)
