"""Explains why a file in Ollama's store does not load. The usual advice, to download it again, would not help."""

import re
from pathlib import Path

from llamaserve.core.errors import BadModelFile


def ollama_format_error(path: Path, reason: str) -> BadModelFile | None:
    """Returns the error for a GGUF that the engine refuses, if it is one of Ollama's blobs."""
    if path.parent.name != "blobs" or not re.fullmatch("sha256-[0-9a-f]{64}", path.name):
        return None
    return BadModelFile(
        f"The engine can't load {path} ({reason}). Ollama stores some families, such as Gemma, Qwen3.5 and gpt-oss, in "
        "a format of its own, which only its patched llama.cpp reads. If Ollama runs this model, nothing is wrong with "
        "the file: get a standard GGUF of it, which `llamaserve search` finds by the model's name."
    )
