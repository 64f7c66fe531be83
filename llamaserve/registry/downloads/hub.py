"""Fetches a model from the Hugging Face Hub. This runs in a child, so the server never holds the Hub's client."""

import json
import os
import re
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from llamaserve.core.errors import LlamaserveError, ModelUnavailable
from llamaserve.registry.convert import QUANTS, SOURCE_FILES, Safetensors, predates_sources
from llamaserve.registry.convert.config import Idefics3Config, parse_config
from llamaserve.registry.convert.refusals import unsupported
from llamaserve.registry.convert.tokenizers import check_tokenizer
from llamaserve.registry.downloads import offline
from llamaserve.registry.downloads.adapters import PEFT_FILES
from llamaserve.registry.downloads.companions import Role, choose_companion, metadata_confirms_choice
from llamaserve.registry.downloads.hub_cache import RepoSnapshot
from llamaserve.registry.downloads.hub_errors import explain
from llamaserve.registry.downloads.pulled_list import PulledList, Record
from llamaserve.registry.downloads.quants import choose_gguf, model_files
from llamaserve.registry.gguf_file import check_gguf
from llamaserve.registry.repo import HubUnavailable, RepoRef

_OTHER_SOCKS = re.compile(r"\Asocks(4a?)?://", re.IGNORECASE)


def download(
    hf: str, cache_dir: Path, roles: list[Role], repair: bool, on_progress: Callable[[float], None]
) -> Safetensors | None:
    """Fetches and records a GGUF with the companions of these roles, or else fetches and returns safetensors.

    A model on disk stays at its commit. To `repair` it is to choose its files again, from the list of all the repo's.
    """
    pulled_list = PulledList(cache_dir)
    record = pulled_list.record(hf)
    with _open_snapshot(hf, record.commit if record.weights else None, pulled_list) as snapshot:
        if repair and not snapshot.is_complete:
            raise HubUnavailable(str(snapshot.outage))
        model = record.weights
        if repair or not model or record.converter:  # a converted model's projector is made with its weights
            names = _choose_certain_weights(snapshot)
            if repair and _is_converted_from(record, [snapshot.folder / name for name in names]):
                with pulled_list.edit() as contents:
                    contents.models[hf].is_checked = True
                return None
            if not names[0].lower().endswith(".gguf"):
                return _fetch_safetensors(snapshot, names, on_progress)
            model = snapshot.fetch(names, on_progress)[0]
            check_gguf(model)
            with pulled_list.edit() as contents:
                contents.set_weights(hf, model, is_checked=snapshot.is_complete)
        else:
            roles = record.missing_roles(roles)
        _fetch_companions(snapshot, model, roles, on_progress)
    return None


def download_adapter(hf: str, cache_dir: Path, on_progress: Callable[[float], None]) -> None:
    """Fetches a LoRA adapter, and records its GGUF or its PEFT folder."""
    with _open_snapshot(hf, None, PulledList(cache_dir)) as snapshot:
        ref, files = snapshot.ref, snapshot.files
        if not (ref.file or ref.quant) and PEFT_FILES[0] in files:
            snapshot.fetch([file for file in PEFT_FILES if file in files or not snapshot.is_complete], on_progress)
            adapter = snapshot.folder
        elif model_files(files):
            adapter = snapshot.fetch(_choose_certain_weights(snapshot), on_progress)[0]
        elif snapshot.outage:
            raise HubUnavailable(snapshot.outage)
        else:
            raise ModelUnavailable(f"{ref.repo} is no LoRA adapter: it has neither a GGUF nor {PEFT_FILES[0]}.")
        with snapshot.pulled_list.edit() as contents:
            contents.models[hf].companions["adapter"] = adapter


@contextmanager
def _open_snapshot(hf: str, commit: str | None, pulled_list: PulledList) -> Iterator[RepoSnapshot]:
    """Lists the repo's files, and turns the client's errors in the enclosed code into ours."""
    ref = RepoRef.parse(hf)
    normalize_socks_proxies()
    try:
        yield RepoSnapshot(ref, commit, pulled_list)
    except LlamaserveError:
        raise
    except Exception as error:
        raise ModelUnavailable(explain(ref, error)) from error


def choose_weights(ref: RepoRef, files: list[str]) -> list[str]:
    """Returns the parts of a GGUF, or else the files to convert."""
    if ref.file or model_files(files):
        return choose_gguf(ref, files)
    sources = [file for file in files if any(fnmatchcase(file, pattern) for pattern in SOURCE_FILES)]
    if "config.json" not in sources or not any(file.endswith(".safetensors") for file in sources):
        raise unsupported("it has neither a GGUF nor safetensors")
    if ref.quant and ref.quant not in QUANTS:
        raise ModelUnavailable(
            f"{ref.repo} has no GGUF, and can't be converted to {ref.quant}. Choose one of {', '.join(QUANTS)}."
        )
    return sources


def _choose_certain_weights(snapshot: RepoSnapshot) -> list[str]:
    """Chooses the weights. If only the cache's files are known, it raises unless the Hub would give the same."""
    if snapshot.is_complete:
        return choose_weights(snapshot.ref, snapshot.files)
    try:
        names = choose_weights(snapshot.ref, snapshot.files)
    except ModelUnavailable:  # what it says of the repo is true only of the cache
        raise HubUnavailable(str(snapshot.outage)) from None
    offline.check_weights_are_certain(snapshot, names[0])
    return names


def _is_converted_from(record: Record, sources: list[Path]) -> bool:
    """Returns whether the record's GGUF is an up-to-date conversion of all these files."""
    if not record.gguf or not record.converter or record.is_outdated:
        return False
    # Two records can share one conversion, so having all the files does not prove that it had them.
    return record.files.issuperset(sources) and not predates_sources(record.gguf, sources)


def _fetch_safetensors(snapshot: RepoSnapshot, names: list[str], on_progress: Callable[[float], None]) -> Safetensors:
    """Fetches the files to convert. It refuses what the small ones rule out, before the weights are downloaded."""
    snapshot.fetch([file for file in ("config.json", "tokenizer.json") if file in names], lambda _: None)
    try:
        config = parse_config(json.loads((snapshot.folder / "config.json").read_bytes()))
        check_tokenizer(config, snapshot.folder)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise unsupported("its config.json is not JSON") from None
    quant, has_vision = snapshot.ref.quant or config.default_quant, isinstance(config, Idefics3Config)
    return Safetensors(snapshot.folder, snapshot.fetch(names, on_progress), quant, has_vision, snapshot.is_complete)


def _fetch_companions(
    snapshot: RepoSnapshot, model: Path, roles: list[Role], on_progress: Callable[[float], None]
) -> None:
    """Fetches and records the files that come with a GGUF. It then raises if an outage leaves one unknown."""
    name = model.as_posix().partition(f"/snapshots/{snapshot.folder.name}/")[2]  # the cache's folder may have changed
    chosen = {role: choose_companion(role, name, snapshot.files) for role in roles}
    if snapshot.outage:
        chosen = {role: file for role, file in chosen.items() if offline.is_companion_certain(snapshot, name, file)}
    snapshot.fetch([file for file in chosen.values() if file], on_progress)
    with snapshot.pulled_list.edit() as contents:
        for role, file in chosen.items():
            is_its_own = file and metadata_confirms_choice(snapshot.folder / file, model, snapshot.files)
            contents.models[str(snapshot.ref)].companions[role] = snapshot.folder / str(file) if is_its_own else None
    if len(chosen) < len(roles):
        raise HubUnavailable(str(snapshot.outage))


def normalize_socks_proxies() -> None:
    """Rewrites `socks://` and `socks4://` as `socks5h://` in this process's environment.

    GNOME and Windows name any SOCKS proxy so. The client refuses those schemes even for a host that needs no proxy.
    """
    proxies = urllib.request.getproxies()
    if any(_OTHER_SOCKS.match(address) for address in proxies.values()):
        for scheme, address in proxies.items():  # all of them, since one variable hides the system's whole settings
            os.environ[f"{scheme}_proxy"] = _OTHER_SOCKS.sub("socks5h://", address)
