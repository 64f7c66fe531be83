"""Chooses among the GGUFs in a repo."""

import re
from collections.abc import Iterable
from pathlib import Path

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import parts_of
from llamaserve.registry.gguf_file import first_part, model_stem
from llamaserve.registry.repo import RepoRef

_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|[A-Z]|NL|X{1,2}[SML]))*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
# Projectors, draft heads and calibration data share a repo with the model, and often its quant's name.
_COMPANION = re.compile(
    r"mmproj|(^|/)(mtp|drafts?|eagle\d?|dflash|dspark|imatrix)(/|[-_.][^/]*$)|\.imatrix\.gguf$", re.IGNORECASE
)


def model_files(files: Iterable[str]) -> list[str]:
    """Returns the GGUFs that hold a model, in order, with a split one by its first part."""
    ggufs = (file for file in sorted(files) if file.lower().endswith(".gguf") and file == first_part(file))
    return [file for file in ggufs if not _COMPANION.search(file)]


def choose_gguf(ref: RepoRef, files: list[str]) -> list[str]:
    """Returns every part of the model that `ref` asks for. With no quant named, that is Q4_K_M or the nearest."""
    models = model_files(files)
    if ref.file:
        matches = _files_named(ref, files)
    elif ref.quant:
        wanted = ref.quant.replace("FP16", "F16").replace("FP32", "F32")
        matches = [file for file in models if wanted in (quant_of(file), quant_of(file).removeprefix("UD-"))]
        # Publishers make up new names, so any whole word of a file's name will do.
        word = re.compile(rf"(?<![A-Z0-9]){re.escape(wanted)}(?![A-Z0-9_])", re.IGNORECASE)
        matches = matches or [file for file in models if word.search(model_stem(file))]
    else:
        matches = models
    if not matches:
        offered = dict.fromkeys(quant_of(file) or file for file in models)
        raise ModelUnavailable(f"{ref.repo} has no {ref.file or ref.quant}. It has: {', '.join(offered) or 'no GGUF'}.")
    chosen = [part.as_posix() for part in parts_of(Path(min(matches, key=_distance_from_q4_k_m)))]
    if missing := [part for part in chosen if part not in files]:
        raise ModelUnavailable(f"{ref.repo} lacks {missing[0]}, a part of a split model. Choose another quant.")
    return chosen


def _files_named(ref: RepoRef, files: list[str]) -> list[str]:
    """Returns the file at that path in the repo, or else the only one of that name in a subfolder."""
    if ref.file in files:
        return [file for file in files if file == ref.file]
    namesakes = sorted(file for file in files if Path(file).name == ref.file)
    if len(namesakes) > 1:
        raise ModelUnavailable(
            f"{ref.repo} has more than one {ref.file}: {', '.join(namesakes)}. "
            f"Name one with its folder, as in {ref.repo}:{namesakes[0]}."
        )
    return namesakes


def quant_of(file: str) -> str:
    """Returns the last quant in a file's path, such as "Q4_K_M", or "" if there is none."""
    found = _QUANT.findall(f"{Path(file).parent.as_posix()}/{model_stem(file)}".upper())
    return str(found[-1]).replace("FP16", "F16").replace("FP32", "F32") if found else ""


def bits_of(quant: str) -> int:
    """Returns the bits a weight that a quant's name gives. A name without any counts as the largest."""
    digits = re.search(r"\d+", quant)
    return int(digits[0]) if digits else 64


def without_quant(name: str) -> str:
    """Returns the name in upper case, with a space in place of each quant."""
    return _QUANT.sub(" ", name.upper())


def _distance_from_q4_k_m(file: str) -> tuple[float, bool, bool, int, int]:
    """Returns a sort key: by bits a weight, then K-quants, medium ones, top folders and short names first."""
    quant = quant_of(file)
    # Q4_K_M spends nearly five bits a weight, so five is nearer than three.
    return abs(bits_of(quant) - 4.4), "_K" not in quant, not quant.endswith("_M"), file.count("/"), len(file)
