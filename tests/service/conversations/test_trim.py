from itertools import pairwise

import pytest

from llamaserve.core.requests import Message
from llamaserve.service.conversations.trim import trim

pytestmark = pytest.mark.anyio

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


async def trimmed(conversation, most):
    tries = []

    async def fits(messages):
        tries.append(messages)
        return len(messages) <= most

    kept = await trim(tuple(Message(ROLES[word[0]], word) for word in conversation.split()), fits)
    return " ".join(message.content for message in kept), len(tries)


@pytest.mark.parametrize(
    ("conversation", "most", "kept"),
    [
        ("s u1 a1 u2 a2 u3", 5, "s u2 a2 u3"),
        ("s u1 a1 u2 a2 u3", 3, "s u3"),
        ("s u1 a1 u2 a2 u3", 0, "s u3"),
        ("u1 a1 s u2 a2 u3", 2, "s u3"),
        ("s a0 u1 a1 u2", 4, "s u1 a1 u2"),
        ("u1 a1 t1 a2 u2 a3 t3", 6, "u2 a3 t3"),
        ("s u a1 t1 t1 a2 t2 t2 a3 t3", 8, "s u a2 t2 t2 a3 t3"),
        ("s u a1 t1 t1 a2 t2 t2 a3 t3", 0, "s u a3 t3"),
        ("s a1 t1 a2 t2", 3, "s a2 t2"),
        ("s u", 0, "s u"),
        ("s", 0, "s"),
    ],
)
async def test_the_oldest_turns_go_whole(conversation, most, kept):
    assert (await trimmed(conversation, most))[0] == kept


async def test_a_long_conversation_takes_few_renders():
    kept, renders = await trimmed("u a " * 5000 + "u", 777)
    assert 777 // 3 <= len(kept.split()) <= 777
    assert renders <= 26


async def test_turns_go_in_blocks_so_that_most_prompts_begin_like_the_one_before():
    turns = [f"{role}{number:03}" for number in range(200) for role in "ua"]
    starts = [(await trimmed(" ".join(["s", *turns[:length]]), 40))[0].split()[1] for length in range(41, 400, 2)]
    assert sum(before == after for before, after in pairwise(starts)) >= 0.85 * len(starts)
