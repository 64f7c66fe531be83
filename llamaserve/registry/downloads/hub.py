"""Fetches a model from the Hugging Face Hub. This runs in a child, so the server never holds the Hub's client."""

import errno
import json
import os
import re
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, errors, model_info

from llamaserve.core.errors import LlamaserveError, ModelUnavailable
from llamaserve.registry.convert import QUANTS, SOURCE_FILES
from llamaserve.registry.convert.config import BertConfig, Idefics3Config, LlamaConfig, parse_config
from llamaserve.registry.convert.tokenizers import check_tokenizer
from llamaserve.registry.downloads.adapters import PEFT_FILES
from llamaserve.registry.downloads.companions import Role, choose_companion, metadata_confirms_choice
from llamaserve.registry.downloads.hub_cache import TIMEOUT_SECONDS, RepoSnapshot, cached_commit
from llamaserve.registry.downloads.hub_results import Companions, HubUnavailable, Weights
from llamaserve.registry.downloads.offline import unknown_sources, why_gguf_is_uncertain
from llamaserve.registry.downloads.pairing import name_of_file
from llamaserve.registry.downloads.pulled_list import PulledList
from llamaserve.registry.downloads.quants import choose_gguf, model_files
from llamaserve.registry.repo import RepoRef

_SIZE_TIMEOUT_SECONDS = 5  # chosen by hand to be short, since someone is looking at a list
_OTHER_SOCKS = re.compile(r"\Asocks(4a?)?://", re.IGNORECASE)


@dataclass(frozen=True)
class _Listing:
    snapshot: RepoSnapshot
    files: list[str]
    is_complete: bool  # or else these are only the files that the Hub's cache holds
    outage: str | None  # why the Hub gave no list


def download(hf: str, cache_dir: Path, commit: str | None, on_progress: Callable[[float], None]) -> Weights:
    """Fetches a GGUF or a folder of safetensors, from `commit` or else from the newest."""
    ref = RepoRef.parse(hf)
    with _explain_errors(ref):
        listing = _list_files(ref, cache_dir, commit)
        snapshot = listing.snapshot
        names = _choose_cached_weights(listing) if listing.outage else _choose_weights(ref, listing.files)
        if _are_gguf(names):
            files = snapshot.fetch(names, on_progress)
            return Weights(files[0], listing.is_complete, files)
        config = _fetch_and_check_config(snapshot, names)
        files = snapshot.fetch(names, on_progress)
        quant = ref.quant or config.default_quant
        return Weights(snapshot.folder, listing.is_complete, files, quant, isinstance(config, Idefics3Config))


def download_size(hf: str) -> int | None:
    """Returns how many bytes `download` would fetch, or None if the Hub does not tell."""
    ref = RepoRef.parse(hf)
    _normalize_socks_proxies()
    try:
        info = model_info(ref.repo, revision=ref.revision, timeout=_SIZE_TIMEOUT_SECONDS, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        return sum(sizes[name] for name in _choose_weights(ref, list(sizes))) or None
    except Exception:  # the client's errors change between versions, and a download explains each
        return None


def wanted_files(hf: str, cache_dir: Path, commit: str | None) -> list[Path]:
    """Returns the cache paths of the files that `download` would choose from the whole repo, and fetches none."""
    ref = RepoRef.parse(hf)
    with _explain_errors(ref):
        listing = _list_files(ref, cache_dir, commit)
        if listing.outage and not listing.is_complete:
            raise HubUnavailable(listing.outage)
        return [listing.snapshot.folder / name for name in _choose_weights(ref, listing.files)]


def download_companions(
    hf: str, cache_dir: Path, model: Path, roles: list[Role], on_progress: Callable[[float], None]
) -> Companions:
    """Fetches the files that come with a downloaded GGUF, from the same commit."""
    ref = RepoRef.parse(hf)
    folder = next(folder for folder in model.parents if folder.parent.name == "snapshots")
    name = model.relative_to(folder).as_posix()
    with _explain_errors(ref):
        listing = _list_files(ref, cache_dir, folder.name)
        chosen = {role: choose_companion(role, name, listing.files) for role in roles}
        if listing.outage:
            chosen = {role: file for role, file in chosen.items() if _is_settled_offline(listing, name, file)}
        listing.snapshot.fetch([file for file in chosen.values() if file], on_progress)
    found = {
        role: folder / file if file and metadata_confirms_choice(folder / file, model, listing.files) else None
        for role, file in chosen.items()
    }
    return Companions(found, HubUnavailable(listing.outage) if listing.outage and len(found) < len(roles) else None)


def download_adapter(hf: str, cache_dir: Path, on_progress: Callable[[float], None]) -> Path:
    """Fetches a LoRA adapter, and returns the path of its GGUF or its PEFT folder."""
    ref = RepoRef.parse(hf)
    with _explain_errors(ref):
        listing = _list_files(ref, cache_dir, None)
        snapshot, files = listing.snapshot, listing.files
        if not (ref.file or ref.quant) and PEFT_FILES[0] in files:
            names = [file for file in PEFT_FILES if file in files or not listing.is_complete]
            _check_cached(listing, names)
            snapshot.fetch(names, on_progress)
            return snapshot.folder
        if not model_files(files):
            if listing.outage:
                raise HubUnavailable(listing.outage)
            raise ModelUnavailable(f"{ref.repo} is no LoRA adapter: it has neither a GGUF nor {PEFT_FILES[0]}.")
        return snapshot.fetch(
            _choose_cached_weights(listing) if listing.outage else choose_gguf(ref, files), on_progress
        )[0]


def _list_files(ref: RepoRef, cache_dir: Path, commit: str | None) -> _Listing:
    """Asks the Hub for the repo's files. Without its answer, returns what this machine knows of them."""
    pulled_list = PulledList(cache_dir)
    _normalize_socks_proxies()
    try:
        info = model_info(ref.repo, revision=commit or ref.revision, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # the client's transport, and so its errors, change between versions
        snapshot = RepoSnapshot(ref, commit or cached_commit(ref), pulled_list)
        known = snapshot.known_listing()
        return _Listing(snapshot, known or snapshot.cached_files(), bool(known), _explain(ref, error))
    snapshot = RepoSnapshot(ref, commit or info.sha or "", pulled_list, is_pinned=bool(commit))
    files = [sibling.rfilename for sibling in info.siblings or ()]
    snapshot.save_listing(files)
    return _Listing(snapshot, files, is_complete=True, outage=None)


def _choose_weights(ref: RepoRef, files: list[str]) -> list[str]:
    """Returns the parts of a GGUF, or else the files to convert."""
    if ref.file or model_files(files):
        return choose_gguf(ref, files)
    sources = [file for file in files if any(fnmatchcase(file, pattern) for pattern in SOURCE_FILES)]
    if "config.json" not in sources or not any(file.endswith(".safetensors") for file in sources):
        raise ModelUnavailable(f"{ref.repo} has neither a GGUF nor safetensors. Use a GGUF repo of this model.")
    if ref.quant and ref.quant not in QUANTS:
        raise ModelUnavailable(
            f"{ref.repo} has no GGUF, and can't be converted to {ref.quant}. Choose one of {', '.join(QUANTS)}."
        )
    return sources


def _choose_cached_weights(listing: _Listing) -> list[str]:
    """Chooses the files while the Hub is out of reach. Raises unless the cache holds what the Hub would give."""
    snapshot = listing.snapshot
    if listing.is_complete:
        names = _choose_weights(snapshot.ref, listing.files)
        _check_cached(listing, names)
        return names
    try:
        names = _choose_weights(snapshot.ref, listing.files)
    except ModelUnavailable:  # what it says of the repo is true only of the cache
        raise HubUnavailable(f"{listing.outage}") from None
    if not _are_gguf(names):
        _check_cached(listing, unknown_sources(snapshot.folder, snapshot.absent_files()))
    elif reason := why_gguf_is_uncertain(snapshot.ref, names[0]):
        raise HubUnavailable(f"{listing.outage} {reason}")
    return names


def _check_cached(listing: _Listing, names: list[str]) -> None:
    """While the Hub is out of reach, raises unless the cache holds these files."""
    missing = [name for name in names if not (listing.snapshot.folder / name).exists()]
    if listing.outage and missing:
        raise HubUnavailable(f"{listing.outage} The Hub's cache holds the repo without {', '.join(missing[:5])}.")


def _is_settled_offline(listing: _Listing, model: str, companion: str | None) -> bool:
    """Returns whether the choice of a companion, or of none, is certain without the Hub."""
    if listing.is_complete:
        return not companion or (listing.snapshot.folder / companion).exists()
    if not companion:
        return False
    name, own = name_of_file(companion), name_of_file(model)
    return not name.words or name.is_related(own)  # another name may be that of a model that the cache lacks


def _are_gguf(names: list[str]) -> bool:
    return names[0].lower().endswith(".gguf")


def _fetch_and_check_config(snapshot: RepoSnapshot, files: list[str]) -> LlamaConfig | BertConfig:
    """Returns the repo's config. Refuses what the small files rule out, before the weights are downloaded."""
    snapshot.fetch([file for file in ("config.json", "tokenizer.json") if file in files], lambda _: None)
    try:
        config = parse_config(json.loads((snapshot.folder / "config.json").read_bytes()))
        check_tokenizer(config, snapshot.folder)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise ModelUnavailable(f"{snapshot.ref.repo} has a config.json that is not JSON. Use a GGUF repo.") from None
    except ModelUnavailable as error:
        raise ModelUnavailable(f"{snapshot.ref.repo}: {error.message}") from None
    return config


@contextmanager
def _explain_errors(ref: RepoRef) -> Iterator[None]:
    """Turns the client's errors into ours."""
    try:
        yield
    except LlamaserveError:
        raise
    except Exception as error:
        raise ModelUnavailable(_explain(ref, error)) from error


def _explain(ref: RepoRef, error: Exception) -> str:
    """Returns a message for the user that names the error's cause and its fix."""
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
    if proxy := _proxy_for(constants.ENDPOINT):
        return (
            f"{ref} can't be downloaded through the proxy at {proxy}: {reason}. Check that it is running and speaks "
            "HTTP or SOCKS5, or exempt the Hub with NO_PROXY."
        )
    return f"{ref} can't be downloaded: {reason}. Check the connection and try again."


def _normalize_socks_proxies() -> None:
    """Rewrites `socks://` and `socks4://` as `socks5h://` in this process's environment.

    GNOME and Windows name any SOCKS proxy so. The client refuses those schemes even for a host that needs no proxy.
    """
    proxies = urllib.request.getproxies()
    if any(_OTHER_SOCKS.match(address) for address in proxies.values()):
        for scheme, address in proxies.items():  # all of them, since one variable hides the system's whole settings
            os.environ[f"{scheme}_proxy"] = _OTHER_SOCKS.sub("socks5h://", address)


def _proxy_for(url: str) -> str | None:
    """Returns the host and port of the proxy that a request goes through, without any password."""
    scheme, _, rest = url.partition("://")
    proxies = urllib.request.getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(rest.partition("/")[0]):
        return None
    return address.rpartition("@")[2].rpartition("://")[2].rstrip("/")
