"""Finds a model's companions, in its repo or its folder: its vision projector, and its MTP head."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Literal, NamedTuple

from cachetools import TTLCache, cached

from llamaserve.core.errors import BadModelFile, TooManyFiles, is_out_of_files
from llamaserve.core.files import FileVersion, file_version
from llamaserve.registry.downloads import pairing
from llamaserve.registry.downloads.pairing import ModelName, identify, is_compatible, name_of_file
from llamaserve.registry.downloads.quants import model_files, quant_of
from llamaserve.registry.gguf_file import HEAD_NAME, check_gguf, first_part, kind_of, leading_metadata

Role = Literal["projector", "head"]

_NAMES = {"projector": re.compile(r"mmproj[^/]*\.gguf\Z", re.IGNORECASE), "head": HEAD_NAME}
_SUBFOLDERS = {"projector": "mmproj", "head": "mtp"}  # in any case
# Best first. Quantising a projector changes the answer, while a head only makes drafts, which the model verifies.
_PRECISIONS = {"projector": ("F16", "Q8_0", "BF16", "F32"), "head": ("Q8_0", "Q4_0", "F16", "BF16", "F32")}
# Listing models reads a folder once for each. Chosen by hand to be short: a file can change while its folder does not.
_FOLDER_CACHE_SECONDS = 0.5


class _FolderPairs(NamedTuple):
    models: frozenset[Path]
    companions: tuple[Path, ...]
    pairs: dict[Path, Path]  # each model's companion


def choose_companion(role: Role, model: str, files: Sequence[str]) -> str | None:
    """Returns the repo's file of this role, unless it is named after another model or lies in another's folder."""
    own = name_of_file(model)
    others = _other_models(model, files)
    found = [file for file in files if _NAMES[role].search(file) and file != model]
    found = [file for file in found if not _belongs_to_another([name_of_file(file)], own, others)]
    named = [file for file in found if own.key and name_of_file(file).key == own.key]
    near = [file for file in found if _model_folder(role, file) in PurePosixPath(model).parents]
    related = [file for file in near if name_of_file(file).is_related(own)]
    return min(named or related or near, key=lambda file: (-file.count("/"), _precision_rank(role, file)), default=None)


def metadata_confirms_choice(companion: Path, model: Path, files: Sequence[str]) -> bool:
    """Returns whether a downloaded file's metadata agrees with the choice that `choose_companion` made by its name.

    Another family's name alone does not rule it out, since a fine-tune's repo often has the base model's projector.
    """
    its, own = identify(companion), identify(model)
    return is_compatible(its, own) and not _belongs_to_another(
        its.names, own.file_name, _other_models(model.name, files)
    )


def beside(role: Role, model: Path) -> Path | None:
    """Returns the model's own file of this role, from a folder that may hold those of other models too."""
    folder = _read_folder(role, model.parent, file_version(model.parent))
    if model in folder.models or not folder.companions:
        return folder.pairs.get(model)
    others = [path for path in folder.companions if path != model]  # the model is hidden, or does not look like one
    return _assign_companions(role, [*folder.models, model], others).get(model)


def projectors_near(model: Path) -> list[Path]:
    """Returns the projectors in the model's folder that the engine would take for it."""
    folder = _read_folder("projector", model.parent, file_version(model.parent))
    return [path for path in folder.companions if is_compatible(identify(path), identify(model))]


def check_projector(path: Path) -> None:
    check_gguf(path)
    if not _has_vision_encoder(path):
        raise BadModelFile(f"{path} is not a projector for pictures. Name the model's mmproj file with `projector:`.")


def _other_models(model: str, files: Sequence[str]) -> list[ModelName]:
    return [name for name in map(name_of_file, model_files(files)) if name.key not in (name_of_file(model).key, "")]


def _belongs_to_another(names: Sequence[ModelName], own: ModelName, others: Sequence[ModelName]) -> bool:
    """Returns whether another of the repo's models has a companion's name, or is of its family while `own` is not."""
    if any(name.is_related(own) for name in names):
        return names[0].key in {other.key for other in others}
    return any(name.key == other.key or name.is_related(other) for name in names for other in others)


def _model_folder(role: Role, file: str) -> PurePosixPath:
    """Returns the folder whose models a companion serves: its own, or the parent of an `mmproj` or `mtp` folder."""
    folder = PurePosixPath(file).parent
    return folder.parent if folder.name.lower() == _SUBFOLDERS[role] else folder


@cached(TTLCache(1024, _FOLDER_CACHE_SECONDS), lock=Lock())
def _read_folder(role: Role, folder: Path, _: FileVersion | None) -> _FolderPairs:
    """Returns the folder's models paired with their companions. The folder's version is only part of the cache key."""
    files = _list_ggufs(role, folder)
    is_quant_folder = quant_of(f"{folder.name}.gguf") == folder.name.upper()  # large repos have one for each quant
    if is_quant_folder and role not in map(kind_of, files):
        files += _list_ggufs(role, folder.parent)
    return _pair_files(role, tuple((path, file_version(path)) for path in files))


def _list_ggufs(role: Role, folder: Path) -> list[Path]:
    """Returns the GGUFs in the folder and in its subfolder for this role, each by its first part."""
    paths = _list_folder(folder)
    for subfolder in [path for path in paths if path.name.lower() == _SUBFOLDERS[role]]:
        paths += _list_folder(subfolder)
    return [path for path in paths if path.suffix.lower() == ".gguf" and path.name == first_part(path.name)]


def _list_folder(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        if is_out_of_files(error):
            raise TooManyFiles from None
        return []


@functools.lru_cache(256)
def _pair_files(role: Role, files: tuple[tuple[Path, FileVersion | None], ...]) -> _FolderPairs:
    kinds = {path: kind_of(path) for path, version in files if version}
    models = [path for path, kind in kinds.items() if kind == "model"]
    companions = [
        path for path, kind in kinds.items() if kind == role and (role == "head" or _has_vision_encoder(path))
    ]
    return _FolderPairs(frozenset(models), tuple(companions), _assign_companions(role, models, companions))


def _assign_companions(role: Role, models: Sequence[Path], companions: Sequence[Path]) -> dict[Path, Path]:
    """Gives each model the companion with the strongest evidence, and among equals the best precision."""
    if not companions:
        return {}
    identities = [identify(model) for model in models]
    best: dict[Path, tuple[pairing.Evidence, Path]] = {}
    for companion in sorted(companions, key=lambda path: _precision_rank(role, path.name)):
        for model, evidence in pairing.best_matching_models(identify(companion), identities).items():
            if model not in best or evidence > best[model][0]:
                best[model] = evidence, companion
    return {model: companion for model, (_, companion) in best.items()}


def _has_vision_encoder(projector: Path) -> bool:
    return bool(leading_metadata(projector).get("clip.has_vision_encoder"))


def _precision_rank(role: Role, file: str) -> tuple[int, str]:
    precisions, quant = _PRECISIONS[role], quant_of(file)
    return (precisions.index(quant) if quant in precisions else len(precisions)), file
