"""The prompt for filling in the middle of a file."""

from llamaserve.chat.markers.guard import MarkerGuard, Part
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.jobs import Prompt
from llamaserve.core.model.info import VocabularyInfo
from llamaserve.core.requests import InfillRequest


def infill_prompt(request: InfillRequest, vocabulary: VocabularyInfo, guard: MarkerGuard) -> Prompt:
    """Returns the other files, the prefix and the suffix between the model's infill tokens."""
    tokens = {role: token.id for role, token in vocabulary.infill.items()}
    missing = [role for role in ("prefix", "suffix", "middle") if role not in tokens]
    if missing:
        raise InvalidRequest(
            f"This model can't fill in the middle: its vocabulary has no {' or '.join(missing)} token. "
            "Use a code model that was trained for infill.",
            "model",
        )
    pieces = [
        *_context_files(request, tokens),
        tokens["prefix"],
        request.prefix,
        tokens["suffix"],
        request.suffix,
        tokens["middle"],
    ]
    parts: list[Part] = []
    for piece in pieces:
        parts += [piece] if isinstance(piece, int) else guard.as_text(piece)
    return Prompt(tuple(parts))


def _context_files(request: InfillRequest, tokens: dict[str, int]) -> list[str | int]:
    """Returns the texts and tokens that show the model the project's other files, ahead of the one to fill in."""
    if not request.files:
        return []
    if "separator" not in tokens:
        return ["".join(f"{text}\n\n" for _, text in request.files)]
    pieces: list[str | int] = [tokens["repo"], "project\n"] if "repo" in tokens else []
    for name, text in request.files:
        pieces += [tokens["separator"], f"{name}\n{text}"]
    return [*pieces, tokens["separator"], "current\n"]  # a request does not name the file being edited
