"""What a PEFT folder's adapter_config.json says."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.registry.convert.refusals import unsupported_adapter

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
        """What PEFT multiplies this module's product by. `rank_pattern` needs no reading: the tensors have the rank."""
        own = (alpha for key, alpha in (self.alpha_pattern or {}).items() if re.fullmatch(_selector(key), module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / "adapter_config.json"
    try:
        config = PeftConfig.model_validate_json(path.read_bytes())
        for key in config.alpha_pattern or ():
            re.compile(_selector(key))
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
    if reason := _why_not_plain(config):
        raise unsupported_adapter(folder, reason)
    return config


def _why_not_plain(config: PeftConfig) -> str | None:
    if config.peft_type.upper() != "LORA":
        return f"its kind is {config.peft_type!r:.40}, and the engine applies only LoRA"
    if str(config.init_lora_weights).lower().startswith(_CHANGES_THE_BASE):
        return f"it was trained on changed weights (init_lora_weights is {config.init_lora_weights!r:.40})"
    return next((reason for key, reason in _VARIANTS.items() if getattr(config, key, None)), None)


def _selector(key: str) -> str:
    """A pattern selects the modules whose names end with it."""
    return rf"(.*\.)?({key})"
