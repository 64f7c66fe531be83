"""Turns a folder of safetensors into a GGUF. Importing this is cheap: the heavy work runs in child processes."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.child import run_in_child
from llamaserve.registry.convert.refusals import writing
from llamaserve.registry.gguf_file import leading_metadata

FORMAT_VERSION = 2  # raise it when the same source would give a different file, and say which in `is_current`
QUANTS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
PROJECTOR = "mmproj"  # in place of a quant: the vision projector, always in F16
SOURCE_FILES = (
    "model*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
)


def is_current(gguf: Path, version: int) -> bool:
    """Returns whether a file that `version` of the converter made is as good as today's would be."""
    if version != 1:
        return version == FORMAT_VERSION
    # Version 1 left out a BERT repo's prompts.
    return leading_metadata(gguf).get("general.architecture") != "bert"


def workspace_paths(target: Path) -> tuple[Path, Path]:
    """Returns the folder in which `target` is built, and the lock on that folder."""
    return target.with_name(f".{target.name}.converting"), target.with_name(f".{target.name}.converting.lock")


def convert(source: Path, target: Path, quant: str, on_progress: Callable[[float], None] = lambda _: None) -> None:
    """Makes `target` unless it exists. It appears whole or not at all, and of two callers only one does the work."""
    if quant not in (*QUANTS, PROJECTOR):
        raise ModelUnavailable(f"Safetensors can't be converted to {quant}. Choose one of {', '.join(QUANTS)}.")
    workspace, lock = workspace_paths(target)
    with writing(target), FileLock(lock):
        if target.exists():
            return
        shutil.rmtree(workspace, ignore_errors=True)  # left by a conversion that was killed
        try:
            workspace.mkdir(exist_ok=True)
            # It gets a folder of its own, since the killed conversion's child may outlive it for a moment.
            publish(_build(source, Path(tempfile.mkdtemp(dir=workspace)), quant, on_progress), target)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def _build(source: Path, folder: Path, quant: str, on_progress: Callable[[float], None]) -> Path:
    """Writes an F16 GGUF in `folder`, quantises it if asked, and returns the result's path."""
    # These names don't end in .gguf, so nothing that looks for models finds half of one.
    f16, quantized = folder / "f16.part", folder / "quantized.part"
    if quant == PROJECTOR:
        run_in_child("llamaserve.registry.convert.writer:write_projector", source, f16, on_progress=on_progress)
        return f16
    share = 1 if quant == "F16" else 0.5
    run_in_child(
        "llamaserve.registry.convert.writer:write_f16", source, f16, on_progress=lambda done: on_progress(done * share)
    )
    if quant == "F16":
        return f16
    run_in_child(
        "llamaserve.llama.quantize:quantize",
        f16,
        quantized,
        quant,
        on_progress=lambda done: on_progress(0.5 + done / 2),
    )
    return quantized


def publish(finished: Path, target: Path) -> None:
    """Flushes a finished file to disk, and moves it to `target`."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(target)
