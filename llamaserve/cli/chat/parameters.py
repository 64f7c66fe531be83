"""What `/set NAME VALUE` may name, and the field of a request that each becomes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.model.overrides import Override
from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.overrides import read_overrides

REQUEST_FIELDS = (*Sampling.model_fields, "max_tokens", "stop", "seed", "think", "response_format")
LOAD_KEYS = "context", "gpu_layers"  # changing one loads the model again
OLLAMA_NAMES: Mapping[str, str] = {"num_ctx": "context", "num_gpu": "gpu_layers", "num_predict": "max_tokens"}
SWITCH_WORDS: Mapping[str, bool] = {"on": True, "true": True, "off": False, "false": False}
_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"


def read_parameter(name: str, text: str) -> Any:
    """Parses the value of one of REQUEST_FIELDS. Those that the catalog has too are read as they are there."""
    match name, text.lower():
        case "think", word if word in SWITCH_WORDS:
            return SWITCH_WORDS[word]
        case "think", word if word in _EFFORTS:
            return word
        case "think", _:
            raise InvalidRequest(f"/set think takes on, off or an effort: {', '.join(_EFFORTS)}.")
        case "response_format", "json":
            return {"type": "json_object"}
        case "response_format", _:
            raise InvalidRequest("/set format takes json. Go back to plain text with /set noformat.")
        case "seed", word if word.removeprefix("-").isdecimal() and len(word) < 19:
            return int(word)
        case "seed", _:
            raise InvalidRequest("/set seed takes a whole number of up to 18 digits.")
    (setting,) = read_overrides([Override(name, text, "/set")], Path.cwd()).values()
    return -1 if setting.value is None else setting.value  # `max_tokens: none`
