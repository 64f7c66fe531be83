"""Collects the tokens and texts that end a reply, from the catalog, the template, the GGUF and the engine."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamaserve.chat.markers.search import SHAPE
from llamaserve.chat.markers.turn_markers import TurnMarkers
from llamaserve.core.jobs import Ending
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.model.spec import ModelSpec

_HTML_TAG = re.compile(r"</?[a-z0-9]+>")


@dataclass(frozen=True)
class EndMarker:
    text: str
    source: str
    token: int | None = None
    as_text: bool = False  # matched by its spelling, besides its token if it has one
    at_line_start: bool = False
    is_stop_string: bool = False  # plain text, which acts as a request's `stop` does


def find_end_markers(
    spec: ModelSpec, vocabulary: VocabularyInfo, turns: Sequence[TurnMarkers], stops: Sequence[str]
) -> tuple[EndMarker, ...]:
    """Returns each end marker once, under the first source that has it. `stops` are the entry's, less ignored ones."""

    def as_marker(text: str, source: str) -> EndMarker:
        token = vocabulary.special.get(text)
        return EndMarker(text, source, token.id if token else None, as_text=not token or token.type == "normal")

    inside = {marker for turn in turns for marker in turn.inside}
    ends = [text for turn in turns for text in turn.ends if text not in inside]
    eos = [vocabulary.eos] if vocabulary.eos else []
    declared = [(eos, "GGUF eos_token_id"), (vocabulary.listed_eos, "GGUF eos_token_ids")]
    origin = spec.origins.get("stop", "catalog")
    found = [
        as_marker(text, origin)
        if text in ends or _is_marker_token(text, vocabulary)
        else EndMarker(text, origin, is_stop_string=True)
        for text in stops
    ]
    found += [as_marker(text, "template") for text in ends]
    found += [EndMarker(word, "template", at_line_start=True) for turn in turns for word in turn.words]
    for tokens, source in [*declared, (vocabulary.end_of_generation, "engine")]:
        found += [EndMarker(token.text, source, token.id) for token in tokens if token.text not in inside]
    first: dict[tuple[str, int | None, bool], EndMarker] = {}
    for marker in found:
        first.setdefault((marker.text, marker.token, marker.is_stop_string), marker)
    return tuple(first.values())


def is_part_of_reply(stop: str, reply_markers: Iterable[str], vocabulary: VocabularyInfo) -> bool:
    """Returns whether an entry's stop is a marker, or a run of them, that the model writes inside a reply.

    Ollama's import lists every marker of a template as a stop.
    """
    stop = stop.strip()
    has_marker = bool(re.search(SHAPE, stop)) or _is_marker_token(stop, vocabulary)
    return has_marker and any(stop in marker for marker in reply_markers)


def _is_marker_token(text: str, vocabulary: VocabularyInfo) -> bool:
    """Returns whether a text is a special token that is a marker, and not a blank, a word or an HTML tag."""
    token = vocabulary.special.get(text)
    if token is None:
        return False
    return token.type == "control" or bool(re.fullmatch(SHAPE, text) and not _HTML_TAG.fullmatch(text))


def build_ending(markers: Iterable[EndMarker]) -> Ending:
    """Groups the markers by how the worker matches them: by token, by text, or at the start of a line."""
    markers = list(markers)
    return Ending(
        tokens=frozenset(marker.token for marker in markers if marker.token is not None),
        texts=tuple(marker.text for marker in markers if marker.as_text),
        # A blank line before the next speaker is no part of the reply.
        line_starts=tuple(blank + marker.text for marker in markers if marker.at_line_start for blank in ("", "\n")),
    )
