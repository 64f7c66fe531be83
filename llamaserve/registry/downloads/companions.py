"""Finds the files that come with a model: its projector, and an MTP head in a file of its own.

The engine would take any projector of the right width, and see nonsense.
"""

import functools
import re
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

from llamaserve.core.errors import BadModelFile, TooManyFiles, is_out_of_files
from llamaserve.core.files import FileVersion, file_version
from llamaserve.registry.downloads.quants import family_of, models_among, quant_of
from llamaserve.registry.gguf_file import check_gguf, leading_metadata

Role = Literal["projector", "head"]

_NAMES = {"projector": r"(?i)mmproj[^/]*\.gguf\Z", "head": r"(?i)(^|/)mtp(/|[-_.])[^/]*gguf\Z"}
# Best first. A projector's rounding shows in the answer, and a head's does not.
_PRECISIONS = {"projector": ("F16", "Q8_0", "BF16", "F32"), "head": ("Q8_0", "Q4_0", "F16", "BF16", "F32")}
_SETTLED_NS = 3 * 10**9
_NO_WIDTH = "mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter"  # their `projection_dim` means something else


def in_repo(role: Role, model: str, files: Sequence[str]) -> str | None:
    """A repo's file is its model's, unless it is named after another or lies in another's folder."""
    own, folders = family_of(model), {*PurePosixPath(model).parents, PurePosixPath("MTP"), PurePosixPath("mtp")}
    others = set(map(family_of, models_among(files))) - {own, ""}
    found = [
        file for file in files if re.search(_NAMES[role], file) and family_of(file) not in others and file != model
    ]
    named = [file for file in found if own and family_of(file) == own]
    near = [file for file in found if PurePosixPath(file).parent in folders]
    return min(named or near, key=lambda file: (-file.count("/"), _rank(role, file)), default=None)


def beside(role: Role, model: Path) -> Path | None:
    """A folder can hold anything, so a file there must be this model's by its name or by elimination."""
    models, found = _ggufs_in(role, model.parent)
    if not found and quant_of(f"{model.parent.name}.gguf") == model.parent.name.upper():
        models, found = _ggufs_in(role, model.parent.parent)  # large repos keep each quant in a folder of its name
    own = family_of(model.name)
    others = [other for other in models if family_of(other.name) != own]
    fitting = [path for path in found if path != model and (role == "head" or _sees(path)) and _fits(path, model)]
    named = [path for path in fitting if own and family_of(path.name) == own]
    unnamed = [path for path in fitting if not family_of(path.name) and _is_only_owner(model, path, others)]
    return min(named or unnamed, key=lambda path: _rank(role, path.name), default=None)


def projectors_near(model: Path) -> list[Path]:
    """Those that could be this model's."""
    return [path for path in _ggufs_in("projector", model.parent)[1] if _sees(path) and _fits(path, model)]


def check_projector(path: Path) -> None:
    check_gguf(path)
    if not _sees(path):
        raise BadModelFile(f"{path} is not a projector for pictures. Name the model's mmproj file with `projector:`.")


def _ggufs_in(role: Role, folder: Path) -> tuple[list[Path], list[Path]]:
    """The models, and the files of this role."""
    try:
        version = file_version(folder)
        # Every request asks. A folder's time is too coarse to tell of a change that has only just been made.
        is_settled = version and time.time_ns() - version.modified_ns > _SETTLED_NS
        return (_listed if is_settled else _listed.__wrapped__)(role, folder, version)
    except OSError as error:
        if is_out_of_files(error):
            raise TooManyFiles from None
        return [], []


@functools.lru_cache(256)
def _listed(role: Role, folder: Path, _: FileVersion | None) -> tuple[list[Path], list[Path]]:
    names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    found = [folder / name for name in sorted(names) if re.search(_NAMES[role], name)]
    return [folder / name for name in models_among(names)] if found else [], found


def _is_only_owner(model: Path, projector: Path, others: list[Path]) -> bool:
    def is_namesake(path: Path) -> bool:
        return bool(_names(path) & _names(projector))

    rivals = [other for other in others if _fits(projector, other)]
    return not rivals or (is_namesake(model) and not any(map(is_namesake, rivals)))


def _names(path: Path) -> set[str]:
    return {family_of(f"{leading_metadata(path).get('general.name', '')}.gguf")} - {""}


def _fits(projector: Path, model: Path) -> bool:
    ours, theirs = leading_metadata(model), leading_metadata(projector)
    width = ours.get(f"{ours.get('general.architecture')}.embedding_length")
    wanted = None if theirs.get("clip.projector_type", "") in _NO_WIDTH else theirs.get("clip.vision.projection_dim")
    return not width or not wanted or width == wanted


def _sees(projector: Path) -> bool:
    return bool(leading_metadata(projector).get("clip.has_vision_encoder"))


def _rank(role: Role, file: str) -> tuple[int, str]:
    return (*_PRECISIONS[role], quant_of(file)).index(quant_of(file)), file
