"""Finds the files that come with a model, in its repo or its folder: its projector, and its MTP head."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Literal, NamedTuple

from cachetools import TTLCache, cached

from llamaserve.core.errors import BadModelFile, TooManyFiles, is_out_of_files
from llamaserve.core.files import FileVersion, file_version
from llamaserve.registry.downloads.model_names import ModelName, name_of_file
from llamaserve.registry.downloads.pairing import Claim, fits, identify, owners
from llamaserve.registry.downloads.quants import models_among, quant_of
from llamaserve.registry.gguf_file import HEAD_NAME, check_gguf, first_part, kind_of, leading_metadata

Role = Literal["projector", "head"]

_NAMES = {"projector": re.compile(r"mmproj[^/]*\.gguf\Z", re.IGNORECASE), "head": HEAD_NAME}
_SUBFOLDERS = {"projector": "mmproj", "head": "mtp"}  # in any case
# Best first. A projector's rounding shows in the answer, and a head's does not.
_PRECISIONS = {"projector": ("F16", "Q8_0", "BF16", "F32"), "head": ("Q8_0", "Q4_0", "F16", "BF16", "F32")}
# A model list asks once for each model. This is short, since a file can change while its folder's time does not.
_FOLDER_KEPT_SECONDS = 0.5


class _Folder(NamedTuple):
    models: frozenset[Path]
    companions: tuple[Path, ...]
    pairs: dict[Path, Path]  # by model


def in_repo(role: Role, model: str, files: Sequence[str]) -> str | None:
    """Returns the repo's file of this role, unless it is named after another model or lies in another's folder."""
    own = name_of_file(model)
    others = _other_models(model, files)
    found = [file for file in files if _NAMES[role].search(file) and file != model]
    found = [file for file in found if not _is_anothers([name_of_file(file)], own, others)]
    named = [file for file in found if own.key and name_of_file(file).key == own.key]
    near = [file for file in found if _folder_served(role, file) in PurePosixPath(model).parents]
    related = [file for file in near if name_of_file(file).is_related(own)]
    return min(named or related or near, key=lambda file: (-file.count("/"), _rank(role, file)), default=None)


def suits_in_repo(companion: Path, model: Path, files: Sequence[str]) -> bool:
    """Whether a downloaded file's metadata agrees with `in_repo`'s choice.

    Another family's name alone does not rule it out, since a fine-tune's repo often has the base model's projector.
    """
    its, own = identify(companion), identify(model)
    return fits(its, own) and not _is_anothers(its.names, own.file_name, _other_models(model.name, files))


def beside(role: Role, model: Path) -> Path | None:
    """Returns the model's own file of this role, from a folder that may hold those of other models too."""
    folder = _read_folder(role, model.parent, file_version(model.parent))
    if model in folder.models or not folder.companions:
        return folder.pairs.get(model)
    others = [path for path in folder.companions if path != model]  # the model is hidden, or does not look like one
    return _pair(role, [*folder.models, model], others).get(model)


def projectors_near(model: Path) -> list[Path]:
    """Returns the projectors in the model's folder that the engine would take for it."""
    folder = _read_folder("projector", model.parent, file_version(model.parent))
    return [path for path in folder.companions if fits(identify(path), identify(model))]


def check_projector(path: Path) -> None:
    check_gguf(path)
    if not _sees(path):
        raise BadModelFile(f"{path} is not a projector for pictures. Name the model's mmproj file with `projector:`.")


def _other_models(model: str, files: Sequence[str]) -> list[ModelName]:
    return [name for name in map(name_of_file, models_among(files)) if name.key not in (name_of_file(model).key, "")]


def _is_anothers(names: Sequence[ModelName], own: ModelName, others: Sequence[ModelName]) -> bool:
    """Whether one of the repo's other models has a companion's name, or is of its family while `own` is not."""
    if any(name.is_related(own) for name in names):
        return names[0].key in {other.key for other in others}
    return any(name.key == other.key or name.is_related(other) for name in names for other in others)


def _folder_served(role: Role, file: str) -> PurePosixPath:
    folder = PurePosixPath(file).parent
    return folder.parent if folder.name.lower() == _SUBFOLDERS[role] else folder


@cached(TTLCache(1024, _FOLDER_KEPT_SECONDS), lock=Lock())
def _read_folder(role: Role, folder: Path, _: FileVersion | None) -> _Folder:
    files = _ggufs_in(role, folder)
    is_quant_folder = quant_of(f"{folder.name}.gguf") == folder.name.upper()  # large repos have one for each quant
    if is_quant_folder and role not in map(kind_of, files):
        files += _ggufs_in(role, folder.parent)
    return _pair_folder(role, tuple((path, file_version(path)) for path in files))


def _ggufs_in(role: Role, folder: Path) -> list[Path]:
    """Returns the GGUFs in the folder and in its subfolder for this role, each by its first part."""
    paths = _children(folder)
    for subfolder in [path for path in paths if path.name.lower() == _SUBFOLDERS[role]]:
        paths += _children(subfolder)
    return [path for path in paths if path.suffix.lower() == ".gguf" and path.name == first_part(path.name)]


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        if is_out_of_files(error):
            raise TooManyFiles from None
        return []


@functools.lru_cache(256)
def _pair_folder(role: Role, files: tuple[tuple[Path, FileVersion | None], ...]) -> _Folder:
    kinds = {path: kind_of(path) for path, version in files if version}
    models = [path for path, kind in kinds.items() if kind == "model"]
    companions = [path for path, kind in kinds.items() if kind == role and (role == "head" or _sees(path))]
    return _Folder(frozenset(models), tuple(companions), _pair(role, models, companions))


def _pair(role: Role, models: Sequence[Path], companions: Sequence[Path]) -> dict[Path, Path]:
    """Gives each model the companion that it has the best claim to, and among equals the best precision."""
    if not companions:
        return {}
    identities = [identify(model) for model in models]
    best: dict[Path, tuple[Claim, Path]] = {}
    for companion in sorted(companions, key=lambda path: _rank(role, path.name)):
        for model, claim in owners(identify(companion), identities).items():
            if model not in best or claim > best[model][0]:
                best[model] = claim, companion
    return {model: companion for model, (_, companion) in best.items()}


def _sees(projector: Path) -> bool:
    return bool(leading_metadata(projector).get("clip.has_vision_encoder"))


def _rank(role: Role, file: str) -> tuple[int, str]:
    return (*_PRECISIONS[role], quant_of(file)).index(quant_of(file)), file
