"""Requests to models with random weights. Each must give what it gave alone, before anything was disturbed."""

import itertools
import random
from dataclasses import replace
from functools import partial

import httpx
import numpy as np

from tests.soak.exchange import Ask, Fault
from tests.soak.models import RANDOM
from tests.support.projectors import data_url, noise

CHAT = "/v1/chat/completions"
ROUNDING = 0.05  # of a logprob: the engine adds in another order when a batch has another shape
TEXTS = ["Hm?", *("A shared beginning. " * 4 + ending * 9 for ending in ("Why? ", "1+2=3, ", "ZZ TOP "))]
SENTENCES = [" ".join(words) for words in itertools.permutations(["the", "cat", "sat", "down"], 3)]


class Recorded:
    def __init__(self, url: str) -> None:
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:

            def alone(path: str, body: dict) -> dict:
                return client.post(path, json=body).raise_for_status().json()

            self._chats = [(kind, body, _tokens([alone(CHAT, body)])) for kind, body in _chat_bodies()]
            self._vectors = {
                text: alone("/v1/embeddings", {"model": "embedder", "input": text})["data"][0]["embedding"]
                for text in SENTENCES
            }
        for (_, body, tokens), (_, other, others) in itertools.combinations(self._chats, 2):
            if all(abs(one["logprob"] - two["logprob"]) <= ROUNDING for one, two in zip(tokens, others, strict=True)):
                raise Fault(f"two requests can't be told apart: {body!s:.300} and {other!s:.300}")

    def chat_ask(self, chance: random.Random) -> Ask:
        kind, body, tokens = chance.choice(self._chats)
        ask = Ask(kind, CHAT, body | {"stream": chance.random() < 0.6}, partial(_agree, tokens))
        return replace(ask, leaves_after=chance.randrange(4)) if chance.random() < 0.1 else ask

    def embedding_ask(self, chance: random.Random) -> Ask:
        texts = chance.choices(SENTENCES, k=chance.randrange(1, 20))

        def is_right(frames: list[dict], _: bool) -> bool:
            rows, expected = [row["embedding"] for row in frames[0]["data"]], list(map(self._vectors.get, texts))
            return len(rows) == len(texts) and np.allclose(rows, expected, atol=2e-3)

        return Ask("embeddings", "/v1/embeddings", {"model": "embedder", "input": texts}, is_right)


def _chat_bodies() -> list[tuple[str, dict]]:
    pictures = [{"type": "image_url", "image_url": {"url": data_url(noise(seed))}} for seed in range(3)]
    contents = [*TEXTS, *([{"type": "text", "text": TEXTS[1]}, picture] for picture in pictures)]
    greedy = {"temperature": 0, "max_tokens": 16, "ignore_eos": True, "logprobs": True, "top_logprobs": 2}
    return [
        (
            model + (", with a picture" if isinstance(content, list) else ""),
            {"model": model, "messages": [{"role": "user", "content": content}], "loop_guard": False} | greedy,
        )
        for model in RANDOM
        for content in contents
    ]


def _tokens(frames: list[dict]) -> list[dict]:
    choices = (choice for frame in frames for choice in frame["choices"])
    return [token for choice in choices for token in (choice.get("logprobs") or {}).get("content") or ()]


def _agree(expected: list[dict], frames: list[dict], is_whole: bool) -> bool:
    tokens = _tokens(frames)
    if is_whole and len(tokens) != len(expected):
        return False
    for token, recorded in zip(tokens, expected, strict=False):
        if abs(token["logprob"] - recorded["logprob"]) > ROUNDING:
            return False
        if token["id"] != recorded["id"]:  # only a tie may go the other way, and the rest then follows from it
            second = recorded["top_logprobs"][1]
            return token["id"] == second["id"] and recorded["logprob"] - second["logprob"] <= ROUNDING
    return True
