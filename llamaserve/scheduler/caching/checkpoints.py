"""Where to checkpoint a sliding-window or recurrent model, which can't truncate its state to any length.

Checkpoints go where later prompts are likely to diverge from this one.
"""

from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from llamaserve.scheduler.tokens import Tokens

# These count tokens, and were chosen by hand.
_TURN_GAP = 4  # a turn's closer and the next one's opener lie this close
_LONG_TAIL = 32
_MIN_SPACING = 16
_LONG_MESSAGE = 256
_MIN_QUESTION, _MAX_QUESTION = 64, 256  # what is left for a question at the end of a long message
_COMMON_OPENING = 8  # two questions often begin with the same words, and a third with others
_MIN_SYSTEM_SPACING = 192
_MAX_SYSTEM_PARTS = 7


class Preamble(NamedTuple):
    """The tokens of a prompt that come before its first user's text, and so serve other conversations too."""

    system_start: int = 0  # some templates put the tools first
    end: int = 0

    def is_inside(self, length: int) -> bool:
        return length < self.end - _MIN_SPACING


def checkpoint_lengths(
    prompt: Tokens, markers: Container[int], preamble: Preamble, n_shared: int, n_past: int
) -> set[int]:
    """Returns the lengths at which to save a checkpoint while the prompt is prefilled.

    `markers` end turns, an earlier prompt had the first `n_shared` tokens too, and `n_past` are already cached.
    """
    # Around the last message, for a follow-up, a retry or an edit.
    turn_ends = _turn_ends(prompt.ids, markers)
    lengths = set(turn_ends[-2:])
    if len(prompt) - max(turn_ends, default=0) > _LONG_TAIL:  # a reply that goes on, or a template without markers
        lengths = {*turn_ends[-1:], len(prompt) - _TURN_GAP}

    def add_unless_close(length: int) -> None:
        if not any(0 <= length - earlier < _MIN_SPACING for earlier in (0, n_past, *lengths)):
            lengths.add(length)

    # After the system prompt, for a new chat.
    add_unless_close(preamble.end or min(turn_ends, default=0))
    # After the tools and through the system text, where an agent names its folder or the date.
    for length in _system_lengths(preamble):
        add_unless_close(length)
    # Within the last message, for another question on the same picture or document.
    end = max(lengths, default=0)
    start = max((length for length in (0, preamble.end, *turn_ends) if length < end), default=0)
    if prompt.media and start < prompt.media[-1].end < len(prompt):
        lengths.add(prompt.media[-1].end)
    if n_past + _COMMON_OPENING < n_shared < end:
        add_unless_close(n_shared - _COMMON_OPENING)
    question_start = end - min(max((end - start) // 8, _MIN_QUESTION), _MAX_QUESTION)
    if end - start >= _LONG_MESSAGE and n_shared < question_start:
        add_unless_close(question_start)
    return set(map(prompt.boundary, lengths))


def least_useful(lengths: list[int]) -> int:
    """Returns which checkpoint to drop, given their sorted lengths: the one that lies closest after another.

    The last two serve this conversation and the first serves new ones, so they go only if nothing else is left.
    """
    if len(lengths) <= 3:
        return lengths[len(lengths) - 2]
    return min(pairwise(lengths[:-2]), key=lambda pair: pair[1] - pair[0])[1]


def closest_after_another(lengths: list[int]) -> int:
    """Returns which of these sorted lengths adds the least to the one before it."""
    return min(pairwise([0, *lengths]), key=lambda pair: pair[1] - pair[0])[1]


def _system_lengths(preamble: Preamble) -> list[int]:
    """Returns the start of each of some equal parts of the system text. A short preamble has none."""
    size = preamble.end - preamble.system_start
    parts = min(max(size // _MIN_SYSTEM_SPACING, 1), _MAX_SYSTEM_PARTS)
    starts = (preamble.system_start + size * part // parts for part in range(parts))
    return [start for start in starts if start >= _MIN_SYSTEM_SPACING and preamble.is_inside(start)]


def _turn_ends(ids: list[int], markers: Container[int]) -> list[int]:
    """Returns the length after each marker that does not closely follow another."""
    ends: list[int] = []
    for length, token in enumerate(ids[:-1], start=1):
        if token in markers and length > (ends[-1] if ends else 0) + _TURN_GAP:
            ends.append(length)
    return ends
