"""Fetches a model from the Hugging Face Hub. This runs in a child, so the server never holds the Hub's client."""

import errno
import json
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, model_info

from llamaserve.core.errors import LlamaserveError, ModelUnavailable
from llamaserve.registry.convert import QUANTS, SOURCE_FILES, check_tokenizer, default_quant
from llamaserve.registry.downloads.adapters import PEFT_FILES
from llamaserve.registry.downloads.companions import Role, in_repo
from llamaserve.registry.downloads.hub_cache import TIMEOUT, RepoSnapshot, cached_snapshot
from llamaserve.registry.downloads.pulled_list import PulledList
from llamaserve.registry.downloads.quants import choose_gguf, models_among
from llamaserve.registry.repo import RepoRef


def download(hf: str, cache_dir: Path, on_progress: Callable[[float], None]) -> tuple[Path, str | None]:
    """Returns a GGUF and None, or a folder of safetensors and the quant to convert it to."""
    ref, pulled_list = RepoRef.parse(hf), PulledList(cache_dir)
    try:
        info = model_info(ref.repo, revision=ref.revision, timeout=TIMEOUT)
    except Exception as error:  # the client's transport, and so its errors, change between versions
        if reused := _reuse(ref, pulled_list):
            return reused
        raise ModelUnavailable(_explain(ref, error)) from error
    try:
        files = [sibling.rfilename for sibling in info.siblings or ()]
        return _fetch(RepoSnapshot(ref, info.sha or "", pulled_list), files, on_progress)
    except LlamaserveError:
        raise
    except Exception as error:
        raise ModelUnavailable(_explain(ref, error)) from error


def download_companions(
    hf: str, cache_dir: Path, model: Path, roles: list[Role], on_progress: Callable[[float], None]
) -> dict[Role, Path | None]:
    """The files that come with a downloaded GGUF, from the same commit. None for a role that the repo lacks."""
    ref = RepoRef.parse(hf)
    folder = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    snapshot, name = RepoSnapshot(ref, folder.name, PulledList(cache_dir), is_pinned=True), model.relative_to(folder)

    def fetch(files: list[str]) -> dict[Role, Path | None]:
        chosen = {role: file for role in roles if (file := in_repo(role, name.as_posix(), files))}
        return dict(zip(chosen, snapshot.fetch(list(chosen.values()), on_progress), strict=True))

    try:
        info = model_info(ref.repo, revision=folder.name, timeout=TIMEOUT)
        return dict.fromkeys(roles) | fetch([sibling.rfilename for sibling in info.siblings or ()])
    except LlamaserveError:
        raise
    except Exception as error:
        if reused := fetch(snapshot.cached_files()):
            return reused
        raise ModelUnavailable(_explain(ref, error)) from error


def download_adapter(hf: str, cache_dir: Path, on_progress: Callable[[float], None]) -> Path:
    """Returns a GGUF, or a PEFT folder."""
    ref, pulled_list = RepoRef.parse(hf), PulledList(cache_dir)
    try:
        info = model_info(ref.repo, revision=ref.revision, timeout=TIMEOUT)
        snapshot = RepoSnapshot(ref, info.sha or "", pulled_list)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        if not (ref.file or ref.quant) and PEFT_FILES[0] in files:
            snapshot.fetch([file for file in PEFT_FILES if file in files], on_progress)
            return snapshot.folder
        if not models_among(files):
            raise ModelUnavailable(f"{ref.repo} is no LoRA adapter: it has neither a GGUF nor {PEFT_FILES[0]}.")
        return snapshot.fetch(choose_gguf(ref, files), on_progress)[0]
    except LlamaserveError:
        raise
    except Exception as error:
        raise ModelUnavailable(_explain(ref, error)) from error


def _reuse(ref: RepoRef, pulled_list: PulledList) -> tuple[Path, str | None] | None:
    """The model as the Hub's cache already has it, whoever put it there."""
    try:
        snapshot = cached_snapshot(ref, pulled_list)
        return _fetch(snapshot, snapshot.cached_files(), lambda _: None)
    except (OSError, ModelUnavailable):
        return None


def _fetch(snapshot: RepoSnapshot, files: list[str], on_progress: Callable[[float], None]) -> tuple[Path, str | None]:
    ref = snapshot.ref
    if ref.file or models_among(files):
        return snapshot.fetch(choose_gguf(ref, files), on_progress)[0], None
    sources = [file for file in files if any(fnmatchcase(file, pattern) for pattern in SOURCE_FILES)]
    if "config.json" not in sources or not any(file.endswith(".safetensors") for file in sources):
        raise ModelUnavailable(f"{ref.repo} has neither a GGUF nor safetensors. Use a GGUF repo of this model.")
    if ref.quant and ref.quant not in QUANTS:
        raise ModelUnavailable(
            f"{ref.repo} has no GGUF, and can't be converted to {ref.quant}. Choose one of {', '.join(QUANTS)}."
        )
    config = _checked_config(snapshot, files)
    snapshot.fetch(sources, on_progress)
    return snapshot.folder, ref.quant or default_quant(config)


def _checked_config(snapshot: RepoSnapshot, files: list[str]) -> Any:
    """Refuses what the small files already rule out, before the weights are downloaded."""
    snapshot.fetch([file for file in ("config.json", "tokenizer.json") if file in files], lambda _: None)
    try:
        config = json.loads((snapshot.folder / "config.json").read_bytes())
        check_tokenizer(config, snapshot.folder)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise ModelUnavailable(f"{snapshot.ref.repo} has a config.json that is not JSON. Use a GGUF repo.") from None
    except ModelUnavailable as error:
        raise ModelUnavailable(f"{snapshot.ref.repo}: {error.message}") from None
    return config


def _explain(ref: RepoRef, error: Exception) -> str:
    log_in = "run `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"{ref.repo} is gated. Accept its terms at {constants.ENDPOINT}/{ref.repo}, then {log_in}."
        case errors.RepositoryNotFoundError():
            return f"There is no repo {ref.repo} on the Hub. Check the name; if it is private, {log_in}."
        case errors.RevisionNotFoundError():
            return f"{ref.repo} has no branch, tag or commit {ref.revision!r}."
        case errors.HfHubHTTPError():
            status = error.response.status_code
            fix = f"Check the name and your access; to log in, {log_in}" if 400 < status < 405 else "Try again later"
            return f"The Hub answered {status} for {ref.repo}. {fix}."
        case errors.OfflineModeIsEnabled():
            return f"{ref} is not downloaded, and HF_HUB_OFFLINE is set. Unset it to download the model."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG | errno.EACCES | errno.EROFS | errno.ENOTDIR):
            return (
                f"{ref} can't be saved in {error.filename or constants.HF_HUB_CACHE}: {error.strerror}. "
                "Make room there, or set HF_HUB_CACHE to another folder."
            )
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{ref} can't be downloaded: {reason}. Check the connection and try again."
