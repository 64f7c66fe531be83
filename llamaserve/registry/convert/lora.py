"""Turns a PEFT LoRA folder into a GGUF adapter. It imports numpy, so the front calls it in a child process."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.registry.convert import FORMAT_VERSION, publish
from llamaserve.registry.convert.checkpoint import Checkpoint, Tensor
from llamaserve.registry.convert.lora_base import ARCHITECTURES, EMBEDDINGS, OUTPUT, BaseGguf, tensor_name
from llamaserve.registry.convert.peft_config import PeftConfig, read_peft_config
from llamaserve.registry.convert.refusals import unsupported_adapter
from llamaserve.registry.convert.writer import save

_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.\w+)?(?:\.weight)?"
)
_COPY_OF_THE_BASE = ".base_layer.weight"  # PEFT saves one beside an adapter of the embeddings


def convert_adapter(folder: Path, base: Path, target: Path) -> None:
    """Writes `target`, whole or not at all, for the model whose GGUF is `base`."""
    config, checkpoint, model = read_peft_config(folder), _open_weights(folder), BaseGguf(base)
    if model.architecture not in ARCHITECTURES:
        raise ModelUnavailable(
            f"The adapter in {folder} can't be converted for a {model.architecture!r:.40} model, only for "
            f"{', '.join(ARCHITECTURES)}. Convert it with llama.cpp's convert_lora_to_gguf.py, and name the GGUF."
        )
    tensors = [
        tensor
        for module, (a, b) in _factors(checkpoint).items()
        for tensor in _converted(module, a, b, config, model, folder)
    ]
    if not tensors:
        raise BadModelFile(f"The adapter in {folder} has no LoRA weights for a text model. Download or save it again.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as workspace:
            _write(tensors, model.architecture, partial := Path(workspace, "adapter.part"))
            publish(partial, target)
    except OSError as error:
        raise ModelUnavailable(
            f"Can't write {target}: {error.strerror or error}. Set LLAMASERVE_CACHE_DIR to another folder."
        ) from error


def _open_weights(folder: Path) -> Checkpoint:
    if (folder / "adapter_model.safetensors").is_file():
        return Checkpoint(folder, "adapter_model")
    if (folder / "adapter_model.bin").is_file():
        raise ModelUnavailable(
            f"The adapter in {folder} is a pickle (adapter_model.bin), and reading one can run code. "
            "Save it again with PEFT's save_pretrained(safe_serialization=True)."
        )
    raise ModelUnavailable(f"{folder} has no adapter_model.safetensors. Name the folder that PEFT saved.")


def _factors(checkpoint: Checkpoint) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B by module. A module's weights change by a multiple of B @ A."""
    halves: dict[str, dict[str, Tensor]] = {}
    for name, shape in checkpoint.shapes.items():
        if (found := _FACTOR.fullmatch(name)) and len(shape) == 2:
            halves.setdefault(found["module"], {})[found["half"]] = checkpoint.tensor(name, name, shape, exact=True)
        elif not name.endswith(_COPY_OF_THE_BASE):
            what = f"it replaces whole weights, such as {name!r:.100} (modules_to_save, bias or added tokens)"
            raise unsupported_adapter(checkpoint.folder, what)
    for module, pair in halves.items():
        if len(pair) < 2 or not 0 < pair["A"].shape[0] == pair["B"].shape[1]:
            raise BadModelFile(
                f"The adapter in {checkpoint.folder} lacks a matching lora_A and lora_B for {module!r:.100}. "
                "Download or save it again."
            )
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _converted(
    module: str, a: Tensor, b: Tensor, config: PeftConfig, model: BaseGguf, folder: Path
) -> Iterator[Tensor]:
    if (name := tensor_name(module)) is None:
        if b.read().any():  # B starts as zeros, and stays so in a vision encoder that was trained on text alone
            raise unsupported_adapter(folder, f"it changes {module!r:.100}, which the engine's adapters can't")
        return
    if name in (EMBEDDINGS, OUTPUT) and OUTPUT not in model.shapes:
        raise unsupported_adapter(folder, f"it changes {module}, and this model has one table for input and output")
    shape = (a.shape[1], b.shape[0]) if name == EMBEDDINGS else (b.shape[0], a.shape[1])
    if (expected := model.shapes.get(name)) != shape:
        found = f"is {expected}" if expected else "does not exist"
        trained_on = f" ({config.base_model_name_or_path!r:.120})" if config.base_model_name_or_path else ""
        raise ModelUnavailable(
            f"The adapter in {folder} is for another model: its {module} is {shape}, and in {model.path.name} that "
            f"{found}. Use it with the model that it was trained on{trained_on}."
        )
    (rows, columns), scale = model.orders(name), config.scale(module, rank=a.shape[0])
    if name == EMBEDDINGS:  # the engine looks up a row for each token
        yield Tensor(f"{name}.lora_a", a.shape[::-1], np.float32, lambda: np.ascontiguousarray(a.read().T))
    else:
        yield Tensor(f"{name}.lora_a", a.shape, np.float32, lambda: np.ascontiguousarray(a.read()[:, columns]))
    yield Tensor(f"{name}.lora_b", b.shape, np.float32, lambda: b.read()[rows] * scale)


def _write(tensors: list[Tensor], architecture: str, path: Path) -> None:
    out = gguf.GGUFWriter(path, architecture)
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # A GGUF has one alpha, and PEFT one a module. So each B holds its scale, and 0 tells the engine to add none.
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)
    out.add_uint32("llamaserve.converter_version", FORMAT_VERSION)
    save(out, tensors, path, lambda _: None)
