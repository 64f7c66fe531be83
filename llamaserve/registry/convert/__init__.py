"""Turns a folder of safetensors into a GGUF. Importing this is cheap: the heavy work runs in child processes."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import file_version
from llamaserve.registry.child import run_in_child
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


class Safetensors(NamedTuple):
    """A repo's downloaded files, which are still to be converted."""

    folder: Path
    files: list[Path]
    quant: str
    has_vision: bool  # whether they hold a vision encoder, to make a projector of
    is_checked: bool  # whether they were chosen from the list of all the repo's files, and not from a cache


def is_current(gguf: Path, version: int) -> bool:
    """Returns whether a file that `version` of the converter made is as good as today's would be."""
    if version != 1:
        return version == FORMAT_VERSION
    # Version 1 left out a BERT repo's prompts.
    return leading_metadata(gguf).get("general.architecture") != "bert"


def predates_sources(converted: Path, sources: list[Path]) -> bool:
    """Returns whether a source came into the Hub's cache after the conversion."""
    made = file_version(converted)
    arrivals = filter(None, (file_version(source, follow_symlinks=False) for source in sources))
    return made is not None and any(arrival.modified_ns > made.modified_ns for arrival in arrivals)


def workspace_paths(target: Path) -> tuple[Path, Path]:
    """Returns the folder in which `target` is built, and the lock on that folder."""
    return target.with_name(f".{target.name}.converting"), target.with_name(f".{target.name}.converting.lock")


def convert(source: Path, target: Path, quant: str, on_progress: Callable[[float], None] = lambda _: None) -> None:
    """Makes `target` unless it exists. `quant` is one of QUANTS, or PROJECTOR."""
    writer = f"llamaserve.registry.convert.writer:{'write_projector' if quant == PROJECTOR else 'write_f16'}"

    def write(output: Path) -> None:
        if quant in ("F16", PROJECTOR):
            run_in_child(writer, source, output, on_progress=on_progress)
            return
        f16, quantize = output.with_name("f16.part"), "llamaserve.llama.quantize:quantize"
        run_in_child(writer, source, f16, on_progress=lambda done: on_progress(done / 2))
        run_in_child(quantize, f16, output, quant, on_progress=lambda done: on_progress(0.5 + done / 2))

    build_once(target, write)


def build_once(target: Path, write: Callable[[Path], None]) -> None:
    """Makes `target` of the file that `write` fills. It appears whole or not at all, and of two callers one writes."""
    workspace, lock = workspace_paths(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if target.exists():
                return
            shutil.rmtree(workspace, ignore_errors=True)  # left by a conversion that was killed
            try:
                workspace.mkdir(exist_ok=True)
                # It gets a folder of its own, since the killed conversion's child may outlive it for a moment.
                # Its name does not end in .gguf, so nothing that looks for models finds half of one.
                output = Path(tempfile.mkdtemp(dir=workspace), "output.part")
                write(output)
                with output.open("rb+") as file:
                    os.fsync(file.fileno())
                output.replace(target)
            finally:
                shutil.rmtree(workspace, ignore_errors=True)
    except OSError as error:
        raise ModelUnavailable(
            f"Can't write {target}: {error.strerror or error}. "
            "Make room there, or set LLAMASERVE_CACHE_DIR to another folder."
        ) from error
