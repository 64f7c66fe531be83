"""Asks the Hugging Face Hub about models, and downloads none. This runs in a child, as downloads do."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from llamaserve.core.errors import LlamaserveError, ModelUnavailable
from llamaserve.core.model.kinds import kind_by_name
from llamaserve.registry.convert.config import parse_config
from llamaserve.registry.convert.refusals import leading_to_search, unsupported
from llamaserve.registry.downloads.companions import Role, choose_companion
from llamaserve.registry.downloads.hub import choose_weights
from llamaserve.registry.downloads.hub_errors import explain_gate, explain_outage
from llamaserve.registry.downloads.pairing import name_of_file
from llamaserve.registry.downloads.quants import bits_of, choose_gguf, model_files, quant_of
from llamaserve.registry.gguf_file import parse_leading_metadata
from llamaserve.registry.preview.client import explained, set_up_client
from llamaserve.registry.preview.conversion import estimate_conversion
from llamaserve.registry.preview.remote import FoundRepo, Hits, RemoteModel
from llamaserve.registry.preview.shape import Shape
from llamaserve.registry.repo import HubUnavailable, RepoRef, canonical_repo

# These were chosen by hand.
_CONNECTIONS = 5
_MOST_FOUND = 10
_MOST_LISTED = 100  # repos that are looked through for those
_START_BYTES = 2**16  # of a file, which hold a GGUF's leading metadata or a whole config.json
_USUAL_CONTEXT = 32768
_REMOVED_QUANTS = "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8"  # many repos still have them, and the engine no longer reads them
# GGUF is also used for pictures, video and speech. Many repos name no task.
_TASKS = {None, "text-generation", "image-text-to-text", "any-to-any", "translation", "summarization"}
_TASKS |= {"feature-extraction", "sentence-similarity", "text-ranking", "text-classification", "question-answering"}


def describe(repos: Sequence[str]) -> list[RemoteModel | ModelUnavailable]:
    """Returns, for each `hf` value, the model that a pull would give, or the error that says why that is not known."""

    def describe_one(name: str) -> RemoteModel | ModelUnavailable:
        ref = RepoRef.parse(name)
        try:
            with explained(ref), leading_to_search(ref.repo):
                repo = _Repo(ref)
                files = choose_weights(ref, list(repo.sizes))
                return repo.gguf_model(files) if files[0].lower().endswith(".gguf") else repo.converted_model(files)
        except ModelUnavailable as error:
            return error

    set_up_client()
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        return list(pool.map(describe_one, repos))


def search(words: str) -> Hits:
    """Returns the most downloaded repos of language models in GGUF that match. An outage keeps what came before it."""
    problems = []

    def look_into(info: hf.ModelInfo) -> FoundRepo | None:
        ref = RepoRef(info.id)
        try:
            with explained(ref):
                quants = _Repo(ref).quants()
        except HubUnavailable as error:
            problems.append(error.message)
            return None
        except ModelUnavailable:  # it has gone, or holds no whole model
            return None
        return FoundRepo(quants, info.downloads if isinstance(info.downloads, int) else 0) if quants else None

    set_up_client()
    matches: list[hf.ModelInfo] = []
    try:
        for info in islice(filter(_has_language_model, _list_repos(words)), _MOST_FOUND + 1):
            matches.append(info)
    except HubUnavailable as error:
        problems.append(error.message)
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        found = [repo for repo in pool.map(look_into, matches[:_MOST_FOUND]) if repo]
    return Hits(found, has_more=len(matches) > _MOST_FOUND, problem=next(iter(problems), None))


def _list_repos(words: str) -> Iterator[hf.ModelInfo]:
    try:
        yield from hf.list_models(
            search=words,
            filter="gguf",
            sort="downloads",
            limit=_MOST_LISTED,
            expand=["downloads", "pipeline_tag", "siblings"],
        )
    except LlamaserveError:
        raise
    except errors.HfHubHTTPError as error:
        fix = "Check HF_TOKEN, and that HF_ENDPOINT or your proxy allows searches"
        raise HubUnavailable(f"The Hub answered {error.response.status_code} to the search. {fix}.") from None
    except Exception as error:  # the client's errors change between versions
        raise HubUnavailable(explain_outage(error)) from error


def _has_language_model(info: hf.ModelInfo) -> bool:
    files = (sibling.rfilename for sibling in info.siblings or ())
    return info.pipeline_tag in _TASKS and canonical_repo(info.id) == info.id and bool(model_files(files))


class _Repo:
    """The newest commit of a repo, or the one that `ref` names."""

    def __init__(self, ref: RepoRef) -> None:
        self._ref = ref
        info = hf.model_info(ref.repo, revision=ref.revision, files_metadata=True)
        self.sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        self._summary = info.gguf or {}  # of one of its GGUFs; the Hub gives it for a gated repo too

    def gguf_model(self, parts: list[str]) -> RemoteModel:
        """Returns the model in these files. Its shape is a typical one unless their metadata can be read."""
        model = self._rough_model(parts)
        start = self._read_start(parts[0])
        if start is None:
            return replace(model, gate=explain_gate(self._ref.repo))
        shape = Shape.from_metadata(parse_leading_metadata(start), model.parameters)
        return replace(model, shape=shape, is_rough=False) if shape else model

    def quants(self) -> list[RemoteModel]:
        """Returns each quant of the repo's model, the usual one first, or none if it is not a language model."""
        files = list(self.sizes)
        parts = choose_gguf(self._ref, files)
        usual = self.gguf_model(parts)
        if usual.is_rough and not usual.gate:
            return []
        quants = []
        # Some repos hold several models, whose shapes differ.
        same_model = [file for file in model_files(files) if name_of_file(file).key == name_of_file(parts[0]).key]
        usable = (file for file in same_model if quant_of(file) not in _REMOVED_QUANTS)
        for file in sorted(usable, key=lambda file: file != parts[0]):
            with suppress(ModelUnavailable):  # a part is missing, or the file's name is not one that can be typed
                ref = self._name_of(file)
                size = self._size(choose_gguf(ref, files))
                quants.append(replace(usual, hf=str(ref), quant=quant_of(file), weights=size))
        return quants

    def converted_model(self, sources: list[str]) -> RemoteModel:
        """Returns the model that these safetensors would be converted to."""
        start = self._read_start("config.json")
        if start is None:
            raise ModelUnavailable(explain_gate(self._ref.repo))
        try:
            config = parse_config(json.loads(start))
        except ValueError:
            raise unsupported("its config.json is not JSON") from None
        return estimate_conversion(self._ref, config, self._size(sources))

    def _rough_model(self, parts: list[str]) -> RemoteModel:
        """Returns the model as the list of files and the Hub's summary describe it."""

        def companion_size(role: Role) -> int:
            return self.sizes.get(choose_companion(role, parts[0], list(self.sizes)) or "", 0)

        size, quant = self._size(parts), quant_of(parts[0])
        by_size = max(round(size * 8 / (min(bits_of(quant), 32) + 0.8)), 1) if quant else size  # scales add some bits
        total, context = self._summary.get("total"), self._summary.get("context_length")
        # The summary may be of the projector, or of another model in the repo.
        parameters = total if isinstance(total, int) and by_size / 1.5 < total < by_size * 1.5 else by_size
        context = context if isinstance(context, int) and 0 < context < 2**31 else _USUAL_CONTEXT
        return RemoteModel(
            hf=str(self._ref),
            quant=quant,
            parameters=parameters,
            shape=Shape.typical(parameters, context, kind_by_name(self._ref.repo) or "chat"),
            weights=size,
            projector=companion_size("projector"),
            head=companion_size("head"),
            is_rough=True,
        )

    def _name_of(self, file: str) -> RepoRef:
        """Returns the name by which a pull gets this file: its quant if that is enough, or else its path."""
        by_quant, by_path = replace(self._ref, quant=quant_of(file)), replace(self._ref, file=file)
        if by_quant.quant and choose_gguf(by_quant, list(self.sizes))[0] == file:
            return by_quant
        if canonical_repo(str(by_path)) != str(by_path):
            raise ModelUnavailable(f"{file!r} can't be part of a model's name.")
        return by_path

    def _size(self, files: list[str]) -> int:
        size = sum(self.sizes[file] for file in files)
        if not 0 < size < 2**50:
            raise HubUnavailable(f"The Hub gives no sizes for the files of {self._ref.repo}.")
        return size

    def _read_start(self, file: str) -> bytes | None:
        """Returns the first bytes of a file, or None if the repo is gated and the user has no access."""
        url = hf.hf_hub_url(self._ref.repo, file, revision=self._ref.revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{_START_BYTES - 1}"}
        with suppress(errors.GatedRepoError), hf.get_session().stream("GET", url, headers=headers) as response:
            hf_raise_for_status(response)
            return next(response.iter_bytes(_START_BYTES), b"")  # a mirror may ignore the range
        return None
