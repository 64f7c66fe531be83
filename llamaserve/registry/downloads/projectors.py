"""Finds the projector that belongs to a model. The engine would take any of the same width, and see nonsense."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llamaserve.core.errors import BadModelFile
from llamaserve.registry.downloads.quants import family_of, models_among, quant_of
from llamaserve.registry.gguf_file import check_gguf, leading_metadata

_PRECISIONS = "F16", "Q8_0", "BF16", "F32"  # best first: F16 loses nothing, and every back end is quick at it
_NO_WIDTH = "mlp", "mlp_norm", "ldp", "ldpv2", "resampler", "adapter"  # their `projection_dim` means something else


def projector_in_repo(model: str, files: Sequence[str]) -> str | None:
    """A repo's projector is its model's, unless it is named after another or lies in another's folder."""
    own, folders = family_of(model), PurePosixPath(model).parents
    others = set(map(family_of, models_among(files))) - {own, ""}
    found = [file for file in files if _is_named_projector(file) and family_of(file) not in others]
    named = [file for file in found if own and family_of(file) == own]
    near = [file for file in found if PurePosixPath(file).parent in folders]
    return min(named or near, key=lambda file: (-file.count("/"), _rank(file)), default=None)


def projector_beside(model: Path) -> Path | None:
    """A folder can hold anything, so a projector there must be this model's by its name or by elimination."""
    models, projectors = _ggufs_in(model.parent)
    if not projectors and quant_of(f"{model.parent.name}.gguf") == model.parent.name.upper():
        models, projectors = _ggufs_in(model.parent.parent)  # large repos keep each quant in a folder of its name
    own = family_of(model.name)
    others = [other for other in models if family_of(other.name) != own]
    fitting = [path for path in projectors if _sees(path) and _fits(path, model)]
    named = [path for path in fitting if own and family_of(path.name) == own]
    unnamed = [path for path in fitting if not family_of(path.name) and _is_only_owner(model, path, others)]
    return min(named or unnamed, key=lambda path: _rank(path.name), default=None)


def projectors_near(model: Path) -> list[Path]:
    return _ggufs_in(model.parent)[1]


def check_projector(path: Path) -> None:
    check_gguf(path)
    if not _sees(path):
        raise BadModelFile(f"{path} is not a projector for pictures. Name the model's mmproj file with `projector:`.")


def _ggufs_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The models, and the projectors."""
    names = []
    with suppress(OSError):
        names = [path.name for path in folder.iterdir() if not path.name.startswith(".")]
    projectors = [folder / name for name in sorted(names) if _is_named_projector(name)]
    return [folder / name for name in models_among(names)] if projectors else [], projectors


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


def _is_named_projector(file: str) -> bool:
    return bool(re.search(r"(?i)mmproj[^/]*\.gguf\Z", file))


def _rank(file: str) -> tuple[int, str]:
    return (*_PRECISIONS, quant_of(file)).index(quant_of(file)), file
