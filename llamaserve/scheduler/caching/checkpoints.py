"""Where to save the state of a model that can't go back: at the places that later prompts are likely to leave from."""

from collections.abc import Container
from itertools import pairwise

from llamaserve.scheduler.tokens import Tokens

_SAME_PLACE = 4  # a turn's closer and the next one's opener lie this close
_SHORT_RUN = 32
_LONG_MESSAGE = 256
_QUESTION = 64, 256  # the least and the most tokens that are left for a question at the end of a long message
_COMMON_OPENING = 8  # two questions often begin with the same words, and a third with others


def places(prompt: Tokens, markers: Container[int], preamble: int, shared: int, held: int) -> set[int]:
    """`preamble` tokens come before the first user's text, an earlier prompt had `shared`, and the slot has `held`."""
    turns = _turn_ends(prompt.ids, markers)
    wanted = {*turns[-2:]}
    if len(prompt) - max(turns, default=0) > _SHORT_RUN:  # a reply that goes on, or a template without markers
        wanted = {*turns[-1:], len(prompt) - _SAME_PLACE}

    def add(place: int) -> None:
        if place >= _SHORT_RUN // 2 and not any(0 <= place - other < _SHORT_RUN // 2 for other in (*wanted, held)):
            wanted.add(place)

    add(preamble or min(turns, default=0))
    end = max(wanted, default=0)
    start = max((place for place in (0, preamble, *turns) if place < end), default=0)
    if prompt.media and start < prompt.media[-1].end < len(prompt):
        wanted.add(prompt.media[-1].end)
    if shared - _COMMON_OPENING > held and shared < end:
        add(shared - _COMMON_OPENING)
    if end - start >= _LONG_MESSAGE and shared < (question := end - _question_length(end - start)):
        add(question)
    return set(map(prompt.boundary, wanted))


def least_useful(checkpoints: list[int]) -> int:
    """Of some in order. The last two serve this conversation, and the first serves new ones."""
    if len(checkpoints) <= 3:
        return checkpoints[len(checkpoints) - 2]
    return min(pairwise(checkpoints[:-2]), key=lambda pair: pair[1] - pair[0])[1]


def _turn_ends(ids: list[int], markers: Container[int]) -> list[int]:
    ends: list[int] = []
    for length, token in enumerate(ids[:-1], start=1):
        if token in markers and length > (ends[-1] if ends else 0) + _SAME_PLACE:
            ends.append(length)
    return ends


def _question_length(message: int) -> int:
    return min(max(message // 8, _QUESTION[0]), _QUESTION[1])
