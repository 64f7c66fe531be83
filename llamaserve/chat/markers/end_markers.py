"""What ends a reply, from every source that knows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamaserve.chat.markers.turn_markers import TurnMarkers
from llamaserve.core.jobs import Ending
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.model.spec import ModelSpec


@dataclass(frozen=True)
class EndMarker:
    text: str
    source: str
    token: int | None = None
    as_text: bool = False  # matched by its spelling, besides its token if it has one
    at_line_start: bool = False


def find_end_markers(
    spec: ModelSpec, vocabulary: VocabularyInfo, turns: Sequence[TurnMarkers]
) -> tuple[EndMarker, ...]:
    """A marker that several sources know is listed under the first."""

    def spelled(text: str, source: str) -> EndMarker:
        token = vocabulary.special.get(text)
        return EndMarker(text, source, token.id if token else None, as_text=not token or token.type == "normal")

    inside = {marker for turn in turns for marker in turn.inside}
    eos = [vocabulary.eos] if vocabulary.eos else []
    declared = [(eos, "GGUF eos_token_id"), (vocabulary.listed_eos, "GGUF eos_token_ids")]
    found = [spelled(text, spec.origins.get("stop", "catalog")) for text in spec.stop if text]
    found += [spelled(text, "template") for turn in turns for text in turn.ends if text not in inside]
    found += [EndMarker(word, "template", at_line_start=True) for turn in turns for word in turn.words]
    for tokens, source in [*declared, (vocabulary.end_of_generation, "engine")]:
        found += [EndMarker(token.text, source, token.id) for token in tokens if token.text not in inside]
    first: dict[tuple[str, int | None], EndMarker] = {}
    for marker in found:
        first.setdefault((marker.text, marker.token), marker)
    return tuple(first.values())


def ending(markers: Iterable[EndMarker]) -> Ending:
    markers = list(markers)
    return Ending(
        tokens=frozenset(marker.token for marker in markers if marker.token is not None),
        texts=tuple(marker.text for marker in markers if marker.as_text),
        # A blank line before the next speaker is no part of the reply.
        line_starts=tuple(blank + marker.text for marker in markers if marker.at_line_start for blank in ("", "\n")),
    )
