"""Previews a catalog's entries, gives our picks, and searches the Hub. Any function may wait for a child process."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from llamaserve.core.errors import InvalidRequest, ModelUnavailable, TimedOut, WorkerDied
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.shipped import find_shipped, shipped_name
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.child import run_in_child
from llamaserve.registry.preview.picks import PURPOSES, best_quant, pick
from llamaserve.registry.preview.previewer import Machine, Preview
from llamaserve.registry.preview.remote import Hits, RemoteModel, shipped_figures
from llamaserve.registry.repo import HubUnavailable, RepoRef, names_the_hub
from llamaserve.registry.search_words import is_ollama_name, search_words

# Both were chosen by hand.
_HUB_SECONDS = 30
_LONGEST_QUERY = 200


@dataclass(frozen=True)
class Match:
    preview: Preview
    downloads: int  # of its repo, in the last 30 days


@dataclass(frozen=True)
class SearchResult:
    words: str  # as they were sent to the Hub
    picks: dict[str, Preview] = field(default_factory=dict)  # by purpose, if there are no words or the Hub failed
    matches: list[Match] = field(default_factory=list)
    has_more: bool = False
    problem: str | None = None  # why the Hub gave no matches, or not all


def search(text: str, catalog: CatalogSource, machine: Machine) -> SearchResult:
    """Returns the repos that match, each at its best quant. With no words, or no Hub, it returns our picks."""
    words = _words_of(text)
    if not words:
        return SearchResult(words, _picks(catalog, machine))
    try:
        hits: Hits = run_in_child("llamaserve.registry.preview.hub:search", words, timeout=_HUB_SECONDS)
    except WorkerDied as death:
        hits = Hits([], problem=_explain_death(death))
    if hits.problem and not hits.repos:
        return SearchResult(words, _picks(catalog, machine), problem=hits.problem)
    matches = [
        Match(best_quant([machine.preview(catalog.for_repo(each.hf), each) for each in repo.quants]), repo.downloads)
        for repo in hits.repos
    ]
    return SearchResult(words, {}, matches, hits.has_more, hits.problem)


def look_up(repos: Sequence[str]) -> dict[str, RemoteModel | ModelUnavailable]:
    """Returns the model of each `hf` value, or why it is not known. The Hub is asked only of those we don't ship."""
    shipped = shipped_figures()
    found: dict[str, RemoteModel | ModelUnavailable] = {
        hf: shipped[hf.lower()] for hf in repos if hf.lower() in shipped
    }
    others = [hf for hf in dict.fromkeys(repos) if hf not in found]
    if not others:
        return found
    try:
        answers = run_in_child("llamaserve.registry.preview.hub:describe", others, timeout=_HUB_SECONDS)
    except WorkerDied as death:
        answers = [HubUnavailable(_explain_death(death))] * len(others)
    return found | dict(zip(others, answers, strict=True))


def _picks(catalog: CatalogSource, machine: Machine) -> dict[str, Preview]:
    names = {name for purpose in PURPOSES.values() for name in purpose.candidates}
    specs = {name: _entry_for(name, catalog) for name in names}
    previews = {name: machine.preview(spec, shipped_figures()[str(spec.hf).lower()]) for name, spec in specs.items()}
    return {name: pick(purpose, previews) for name, purpose in PURPOSES.items()}


def _entry_for(name: str, catalog: CatalogSource) -> ModelSpec:
    """Returns the entry that serves a shipped model. The user's catalog may have given its name to another."""
    shipped, named = find_shipped(name), catalog.to_pull(name)
    assert shipped and shipped.hf and named
    return named if named.hf and shipped_name(named.hf) == name else catalog.for_repo(shipped.hf)


def _words_of(text: str) -> str:
    """Returns what to ask the Hub for. An address, or a name from Ollama's registry, would match nothing as it is."""
    text = " ".join(text.split())
    if len(text) > _LONGEST_QUERY or not text.isprintable():
        raise InvalidRequest(f"A search takes at most {_LONGEST_QUERY} printable characters.", "words")
    if names_the_hub(text):
        with suppress(ValueError):
            return RepoRef.parse(text).repo
    return search_words(text) if is_ollama_name(text) else text


def _explain_death(death: WorkerDied) -> str:
    return "The Hub is too slow to answer. Try again later." if isinstance(death, TimedOut) else death.message
