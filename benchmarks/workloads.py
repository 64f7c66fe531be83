"""Kinds of work for an OpenAI-compatible server. Texts come from Python's own library."""

import importlib
import inspect
import itertools
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pydoc_data.topics import topics

import openai

MANUAL = " ".join(" ".join(topics.values()).split())
EARLIER = MANUAL[:24000]  # the same in every round, so that only the first one prefills it
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
SUBJECTS = ["lighthouses", "bread", "glaciers", "the bicycle", "tea", "maps", "bees", "railways", "salt", "clocks"]
CODE = [
    "colorsys:rgb_to_hls",
    "colorsys:hsv_to_rgb",
    "colorsys:rgb_to_hsv",
    "colorsys:yiq_to_rgb",
    "heapq:_siftdown",
    "calendar:timegm",
    "fnmatch:filter",
    "textwrap:indent",
]
ORDER = {
    "customer_full_name": "string",
    "delivery_city": "string",
    "product_description": "string",
    "quantity_ordered": "integer",
    "unit_price_in_dollars": "integer",
    "is_express_delivery": "boolean",
}


@dataclass(frozen=True)
class Timing:
    arrivals: list[float]  # seconds from the request to each piece of text
    seconds: float
    tokens: int
    text: str = ""
    prompt_tokens: int = 0
    cached: float = 0  # the share of the prompt
    kept_drafts: int = 0
    lost_drafts: int = 0


@dataclass(frozen=True)
class Server:
    client: openai.OpenAI
    model: str

    def chat(self, text: str | list, max_tokens: int, system: str = "Be helpful.", history=(), **options) -> Timing:
        messages = [{"role": "system", "content": system}, *history, {"role": "user", "content": text}]
        options.setdefault("temperature", 0)
        start, arrivals, pieces, usage = time.perf_counter(), [], [], None
        for chunk in self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            max_tokens=max_tokens,
            stream=True,
            stream_options={"include_usage": True},
            **options,
        ):
            delta = chunk.choices[0].delta if chunk.choices else None
            if delta and (delta.content or getattr(delta, "reasoning_content", None)):
                arrivals.append(time.perf_counter() - start)
                pieces.append(delta.content or "")
            usage = chunk.usage or usage
        seconds = time.perf_counter() - start
        cached, details = usage.prompt_tokens_details.cached_tokens, usage.completion_tokens_details
        drafts = (details.accepted_prediction_tokens, details.rejected_prediction_tokens) if details else (0, 0)
        return Timing(
            arrivals or [seconds],
            seconds,
            usage.completion_tokens,
            "".join(pieces),
            usage.prompt_tokens,
            cached / usage.prompt_tokens,
            *drafts,
        )

    def embed(self, texts: list[str]) -> list[list[float]]:
        return [row.embedding for row in self.client.embeddings.create(model=self.model, input=texts).data]


def document(rng: random.Random, characters: int) -> str:
    start = rng.randrange(len(MANUAL) - characters)
    return f"{rng.getrandbits(40):x}. {MANUAL[start : start + characters]}"


def essay(rng: random.Random) -> str:
    return f"Write a long essay on the history of {rng.choice(SUBJECTS)} and {rng.choice(SUBJECTS)}."


def ms_per_token(timing: Timing) -> float:
    return 1000 * (timing.seconds - timing.arrivals[0]) / max(timing.tokens - 1, 1)


def prose(server: Server, rng: random.Random) -> float:
    """ms a token: free text, sampled"""
    return ms_per_token(server.chat(essay(rng), 128, seed=rng.getrandbits(30), **SAMPLED))


def long_prompt(server: Server, rng: random.Random) -> float:
    """ms to the first token: 6,000 new characters"""
    return 1000 * server.chat("Summarise.", 1, document(rng, 6000)).seconds


def deep(server: Server, rng: random.Random) -> float:
    """ms a token: free text after 12,000 characters"""
    text = f"{document(rng, 12000)}\n\nNow forget that. {essay(rng)}"
    return ms_per_token(server.chat(text, 96, seed=rng.getrandbits(30), **SAMPLED))


def four_users(server: Server, rng: random.Random) -> float:
    """ms a token, in total: four streams at once"""
    texts, start = [essay(rng) for _ in range(4)], time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        tokens = sum(pool.map(lambda text: server.chat(text, 96, **SAMPLED).tokens, texts))
    return 1000 * (time.perf_counter() - start) / tokens


def edit(server: Server, rng: random.Random, system: str = "Be helpful.") -> float:
    """ms a token: give back a function with one change"""
    module, name = rng.choice(CODE).split(":")
    source = inspect.getsource(getattr(importlib.import_module(module), name))
    text = f"```python\n{source}```\nRename the function to f{rng.getrandbits(12)} and give the whole code back."
    return ms_per_token(server.chat(text, 160, system))


def extract(server: Server, rng: random.Random) -> float:
    """ms a request: fill a JSON schema"""
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in ORDER.items()},
        "required": list(ORDER),
        "additionalProperties": False,
    }
    text = (
        f"Order {rng.getrandbits(16)} as JSON: Ann Example of Leeds wants {rng.randrange(2, 90)} books about "
        f"{rng.choice(SUBJECTS)} at {rng.randrange(5, 60)} dollars each, by express."
    )
    wanted = {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": schema}}
    return 1000 * server.chat(text, 160, response_format=wanted).seconds


def come_back(server: Server, rng: random.Random) -> float:
    """ms to the first token: return to the first of six conversations"""
    texts = [document(rng, 2500) for _ in range(6)]
    for text in texts:
        server.chat("Summarise.", 1, text)
    return 1000 * server.chat("List the key words.", 1, texts[0]).seconds


def fan_out(server: Server, rng: random.Random) -> float:
    """ms in total: four questions at once on one new document"""
    text, start = document(rng, 4000), time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ask: server.chat(ask, 8, text), ["Title?", "Summary?", "Key words?", "Audience?"]))
    return 1000 * (time.perf_counter() - start)


def stall(server: Server, rng: random.Random) -> float:
    """ms: the longest pause in a stream while another's long prompt is read"""
    text, long_text = essay(rng), document(rng, 6000)
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.chat, text, 128)
        time.sleep(0.4)
        server.chat("Summarise.", 1, long_text)
        times = stream.result().arrivals
    return 1000 * max(b - a for a, b in itertools.pairwise(times))


def busy(server: Server, rng: random.Random) -> float:
    """ms a token: free text while another program keeps one core busy"""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return prose(server, rng)
        finally:
            other.kill()


def long_chat(server: Server, rng: random.Random) -> float:
    """ms a token: free text, 24,000 characters into a conversation"""
    options = {"seed": rng.getrandbits(30), "extra_body": {"ignore_eos": True}, **SAMPLED}
    return ms_per_token(server.chat(f"Now forget that. {essay(rng)}", 64, EARLIER, **options))


def long_edit(server: Server, rng: random.Random) -> float:
    """ms a token: an edit, 24,000 characters into a conversation"""
    return edit(server, rng, EARLIER)


def long_read(server: Server, rng: random.Random) -> float:
    """ms to the first token: 2,000 new characters, 24,000 into a conversation"""
    server.chat("Hello", 1, EARLIER)
    return 1000 * server.chat(document(rng, 2000), 1, EARLIER).seconds


_SHORT = prose, long_prompt, deep, four_users, edit, extract, come_back, fan_out, stall, busy
WORKLOADS: dict[str, Callable[[Server, random.Random], float]] = {
    each.__name__: each for each in (*_SHORT, long_chat, long_edit, long_read)
}
