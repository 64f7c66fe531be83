"""Turns a PEFT LoRA folder into a GGUF adapter. It imports numpy, so the front calls it in a child process."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.registry.convert import FORMAT_VERSION
from llamaserve.registry.convert.lora_base import ARCHITECTURES, EMBEDDINGS, OUTPUT, BaseGguf, tensor_name
from llamaserve.registry.convert.refusals import unsupported_adapter
from llamaserve.registry.convert.safetensors_folder import SafetensorsFolder, Tensor
from llamaserve.registry.convert.writer import save

_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<half>[AB])(?:\.\w+)?(?:\.weight)?"
)
_COPY_OF_THE_BASE = ".base_layer.weight"  # PEFT saves one beside an adapter of the embeddings
# Keys that, when set, make the adapter more than a sum of low-rank products.
_VARIANTS: Mapping[str, str] = {
    "use_dora": "it is DoRA, which the engine can't apply",
    "use_qalora": "it is QA-LoRA, which the engine can't apply",
    "alora_invocation_tokens": "it is an activated LoRA, which applies only after certain tokens",
    "lora_bias": "it has biases (lora_bias)",
    "layer_replication": "it adds layers to the model (layer_replication)",
    "target_parameters": "it changes the weights of experts (target_parameters)",
    "trainable_token_indices": "it replaces some tokens' embeddings (trainable_token_indices)",
}
_CHANGES_THE_BASE = "pissa", "olora", "corda", "loftq"  # values of init_lora_weights


class PeftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="allow")

    peft_type: str = "LORA"
    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str | None = None

    def scale(self, module: str, rank: int) -> float:
        """Returns what PEFT multiplies this module's B @ A by. The tensors give the rank, not `rank_pattern`."""
        own = (alpha for key, alpha in (self.alpha_pattern or {}).items() if re.fullmatch(_module_pattern(key), module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def convert_adapter(folder: Path, base: Path, target: Path) -> None:
    """Writes the adapter `target` for the model whose GGUF is `base`."""
    config = _read_peft_config(folder)
    weights = _open_weights(folder)
    model = BaseGguf(base)
    if model.architecture not in ARCHITECTURES:
        raise ModelUnavailable(
            f"The adapter in {folder} can't be converted for a {model.architecture!r:.40} model, only for "
            f"{', '.join(ARCHITECTURES)}. Convert it with llama.cpp's convert_lora_to_gguf.py, and name the GGUF."
        )
    tensors = [
        tensor
        for module, (a, b) in _pair_factors(weights).items()
        for tensor in _convert_pair(module, a, b, config, model, folder)
    ]
    if not tensors:
        raise BadModelFile(f"The adapter in {folder} has no LoRA weights for a text model. Download or save it again.")
    out = gguf.GGUFWriter(target, model.architecture)
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # A GGUF has one alpha, and PEFT one a module. So each B holds its scale, and 0 tells the engine to add none.
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)
    out.add_uint32("llamaserve.converter_version", FORMAT_VERSION)
    save(out, tensors, target, lambda _: None)


def _read_peft_config(folder: Path) -> PeftConfig:
    path = folder / "adapter_config.json"
    try:
        config = PeftConfig.model_validate_json(path.read_bytes())
        for key in config.alpha_pattern or ():
            re.compile(_module_pattern(key))
    except OSError as error:
        raise ModelUnavailable(
            f"{path} can't be read: {error.strerror}. Name the folder that PEFT saved, or a GGUF adapter."
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise BadModelFile(f"{path} is damaged ({cause:.200}). Download or save it again.") from None
    except re.error as error:
        raise BadModelFile(f"{path} has a bad pattern in alpha_pattern ({error}). Correct it.") from None
    if config.peft_type.upper() != "LORA":
        raise unsupported_adapter(folder, f"its kind is {config.peft_type!r:.40}, and the engine applies only LoRA")
    if str(config.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
        start = f"init_lora_weights is {config.init_lora_weights!r:.40}"
        raise unsupported_adapter(folder, f"it was trained on changed weights ({start})")
    for key, reason in _VARIANTS.items():
        if getattr(config, key, None):
            raise unsupported_adapter(folder, reason)
    return config


def _module_pattern(key: str) -> str:
    """Returns the regex for a key of `alpha_pattern`, which selects the modules whose names end with it."""
    return rf"(.*\.)?({key})"


def _open_weights(folder: Path) -> SafetensorsFolder:
    if (folder / "adapter_model.safetensors").is_file():
        return SafetensorsFolder(folder, "adapter_model")
    if (folder / "adapter_model.bin").is_file():
        raise ModelUnavailable(
            f"The adapter in {folder} is a pickle (adapter_model.bin), and reading one can run code. "
            "Save it again with PEFT's save_pretrained(safe_serialization=True)."
        )
    raise ModelUnavailable(f"{folder} has no adapter_model.safetensors. Name the folder that PEFT saved.")


def _pair_factors(folder: SafetensorsFolder) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the matrices A and B of each module, whose weights the adapter changes by a multiple of B @ A."""
    halves: dict[str, dict[str, Tensor]] = {}
    for name, shape in folder.shapes.items():
        found = _FACTOR.fullmatch(name)
        if found and len(shape) == 2:
            halves.setdefault(found["module"], {})[found["half"]] = folder.tensor(name, name, shape, exact=True)
        elif not name.endswith(_COPY_OF_THE_BASE):
            what = f"it replaces whole weights, such as {name!r:.100} (modules_to_save, bias or added tokens)"
            raise unsupported_adapter(folder.path, what)
    for module, pair in halves.items():
        if len(pair) < 2 or not 0 < pair["A"].shape[0] == pair["B"].shape[1]:
            raise BadModelFile(
                f"The adapter in {folder.path} lacks a matching lora_A and lora_B for {module!r:.100}. "
                "Download or save it again."
            )
    return {module: (pair["A"], pair["B"]) for module, pair in halves.items()}


def _convert_pair(
    module: str, a: Tensor, b: Tensor, config: PeftConfig, model: BaseGguf, folder: Path
) -> Iterator[Tensor]:
    """Yields a module's A and B as the engine takes them. Raises if they don't fit the base model."""
    name = tensor_name(module)
    if name is None:
        if b.read().any():  # B starts as zeros, and stays so in a vision encoder that was trained on text alone
            raise unsupported_adapter(folder, f"it changes {module!r:.100}, which the engine's adapters can't")
        return
    if name in (EMBEDDINGS, OUTPUT) and OUTPUT not in model.shapes:
        raise unsupported_adapter(folder, f"it changes {module}, and this model has one table for input and output")
    shape = (a.shape[1], b.shape[0]) if name == EMBEDDINGS else (b.shape[0], a.shape[1])
    expected = model.shapes.get(name)
    if expected != shape:
        found = f"is {expected}" if expected else "does not exist"
        trained_on = f" ({config.base_model_name_or_path!r:.120})" if config.base_model_name_or_path else ""
        raise ModelUnavailable(
            f"The adapter in {folder} is for another model: its {module} is {shape}, and in {model.path.name} that "
            f"{found}. Use it with the model that it was trained on{trained_on}."
        )
    rows, columns = model.orders(name)
    scale = config.scale(module, rank=a.shape[0])
    if name == EMBEDDINGS:  # the engine looks up a row for each token
        yield Tensor(f"{name}.lora_a", a.shape[::-1], np.float32, lambda: np.ascontiguousarray(a.read().T))
    else:
        yield Tensor(f"{name}.lora_a", a.shape, np.float32, lambda: np.ascontiguousarray(a.read()[:, columns]))
    yield Tensor(f"{name}.lora_b", b.shape, np.float32, lambda: b.read()[rows] * scale)
