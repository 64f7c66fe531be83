"""Many mixed requests against a server that is being disturbed: `python -m tests.soak [--requests N]`.

Clients disconnect and read slowly while models are swapped, the catalog is edited and workers are killed. Each request
must end whole or with a clear error, and the server must end with the memory, descriptors and processes it began with.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.scripts import chatml
from tests.support.server import Server, serve, write_catalog

MODELS = ("red", "green", "blue")
WORDS = 120
CONTEXTS = (512, 768, 4096)  # the small ones make replies pause for each other
MOST_GROWTH = 20 * 2**20  # bytes, from the end of the warm-up to the end of the run
PATIENCE = 300  # seconds of silence that count as a hang


class Fault(Exception):
    """The server broke its promise."""


def script(model: str) -> list[str]:
    return [f" {model}{number}" for number in range(WORDS)]


@dataclass(frozen=True)
class Ask:
    path: str
    body: dict
    expected: str  # the words of the reply, or the code of its refusal
    pause: float = 0  # after each line that is read
    leaves_after: int | None = None  # lines


def random_ask(chance: random.Random) -> Ask:
    """Each asks for its own length of its model's script, or its own secret, so that another's text would show."""
    model, length = chance.choice(MODELS), chance.randrange(1, WORDS - 1)
    text = chance.choice(["", "A shared beginning. " * 8]) + f"{chance.random()} " * chance.randrange(1, 8)
    messages = [{"role": "user", "content": text}]
    body = {"model": model, "messages": messages, "max_tokens": length, "stream": chance.random() < 0.6}
    words = " ".join("".join(script(model)[:length]).split())
    chat = "/v1/chat/completions"
    secret = f"{chance.getrandbits(64):x}"
    kinds = [
        (15, Ask(chat, body | {"max_tokens": None, "grammar": f'root ::= "{secret}"'}, secret)),
        (30, Ask(chat, body, words)),
        (10, Ask(chat, body | {"max_tokens": None, "stop": f"{script(model)[length]} "}, words)),
        (5, Ask(chat, body | {"n": 3, "logprobs": True, "top_logprobs": 3}, words)),
        (10, Ask("/v1/completions", body | {"prompt": text}, words)),
        (8, Ask("/v1/messages", body, words)),
        (8, Ask("/api/chat", body | {"options": {"num_predict": length}}, words)),
        (8, Ask(chat, body | {"stream": True}, words, pause=0.02)),
        (12, Ask(chat, body | {"stream": True}, words, leaves_after=chance.randrange(length))),
        (3, Ask(chat, body | {"messages": [{"role": "user", "content": "x" * 9000}]}, "context_length_exceeded")),
        (3, Ask(chat, body | {"model": "nobody"}, "model_not_found")),
        (3, Ask(chat, body | {"temperature": "hot"}, "invalid_request")),
    ]
    return chance.choices([ask for _, ask in kinds], [weight for weight, _ in kinds])[0]


async def frames_of(client: httpx.AsyncClient, ask: Ask) -> list[dict] | None:
    """The JSON objects of a reply in any dialect, or None when the client left first."""
    frames = []
    async with client.stream("POST", ask.path, json=ask.body) as response:
        async for line in response.aiter_lines():
            if len(frames) == ask.leaves_after:
                return None
            if (line := line.removeprefix("data: ")).startswith("{"):
                frames.append(json.loads(line))
                await asyncio.sleep(ask.pause)
    return frames


def texts_of(frames: list[dict]) -> list[str]:
    texts: dict[int, str] = {}
    for frame in frames:
        for choice in frame.get("choices", [frame]):
            part = choice.get("delta") or choice.get("message") or choice
            content = part.get("content") or part.get("text") or ""
            text = content if isinstance(content, str) else "".join(block["text"] for block in content)
            texts[choice.get("index", 0)] = texts.get(choice.get("index", 0), "") + text
    return [" ".join(text.split()) for text in texts.values()]


def judge(ask: Ask, frames: list[dict] | None) -> str:
    if frames is None:
        return "client left"
    error = json.dumps(frames[-1].get("error")) if frames else ""
    if ask.expected in error:
        return "refused, rightly"
    if "died" in error:
        if not all(ask.expected.startswith(text) for text in texts_of(frames[:-1])):
            raise Fault(f"wrong text before an error: {frames}")
        return "told of a killed worker"
    if texts_of(frames) != [ask.expected] * ask.body.get("n", 1):
        raise Fault(f"{ask} got {texts_of(frames)} and ended with {frames[-1:]}")
    return "whole"


class Soak:
    def __init__(self, server: Server, client: httpx.AsyncClient, seed: int) -> None:
        self.server, self.client, self.chance = server, client, random.Random(seed)
        self.outcomes: Counter[str] = Counter()
        self.disturbances: Counter[str] = Counter()
        self.contexts = dict.fromkeys(MODELS, CONTEXTS[0])

    async def run(self, requests: int, clients: int, calm: int) -> None:
        """One disturbance comes in each `calm` requests."""
        numbers = iter(range(1, requests + 1))

        async def one_client() -> None:
            for number in numbers:
                if number % calm == 0:
                    await self.disturb()
                await self.send(random_ask(self.chance))

        await asyncio.gather(*(one_client() for _ in range(clients)))

    async def send(self, ask: Ask) -> None:
        try:
            self.outcomes[judge(ask, await frames_of(self.client, ask))] += 1
        except (Fault, httpx.HTTPError) as fault:
            self.outcomes["FAULT"] += 1
            print(f"FAULT: {fault!r:.2000}", file=sys.stderr)

    async def disturb(self) -> None:
        kinds = self.edit_catalog, self.kill_worker, self.swap_model, self.break_catalog
        kind = kinds[self.disturbances.total() % len(kinds)]
        self.disturbances[kind.__name__] += 1
        await kind(self.chance.choice(MODELS))
        (await self.client.get("/v1/models")).raise_for_status()

    async def edit_catalog(self, model: str) -> None:
        self.contexts[model] = self.chance.choice([each for each in CONTEXTS if each != self.contexts[model]])
        folder = self.server.catalog.parent
        write_catalog(folder, {name: {"path": f"{name}.gguf", "context": size} for name, size in self.contexts.items()})

    async def break_catalog(self, model: str) -> None:
        self.server.catalog.write_text(f"models:\n  {model}: {{pth: oops}}\n")

    async def kill_worker(self, _: str) -> None:
        if workers := sorted(self.server.workers(), key=lambda worker: worker.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.chance.choice(workers).kill()

    async def swap_model(self, model: str) -> None:
        (await self.client.post("/api/generate", json={"model": model, "keep_alive": 0})).raise_for_status()

    async def at_rest(self) -> dict[str, int]:
        """What the front holds with no model loaded and no client connected."""
        for model in MODELS:
            await self.swap_model(model)
        await self.client.aclose()
        front = psutil.Process(self.server.process.pid)
        deadline = time.monotonic() + 20
        while front.children() and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        await asyncio.sleep(0.5)
        descriptors = front.num_handles() if sys.platform == "win32" else front.num_fds()
        return {"memory": front.memory_info().rss, "descriptors": descriptors, "processes": len(front.children())}


async def soak(server: Server, options: argparse.Namespace) -> bool:
    def connect() -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=options.clients)
        return httpx.AsyncClient(base_url=server.url, timeout=PATIENCE, limits=limits, trust_env=False)

    run, began, warm_up = Soak(server, connect(), options.seed), time.monotonic(), options.requests // 5
    await run.run(warm_up, options.clients, options.calm)
    before = await run.at_rest()
    run.client = connect()
    await run.run(options.requests - warm_up, options.clients, options.calm)
    after = await run.at_rest()

    print(f"{options.requests} requests from {options.clients} clients in {time.monotonic() - began:.0f} s")
    for name, count in (*run.outcomes.most_common(), *run.disturbances.items()):
        print(f"  {name}: {count}")
    for name in before:
        print(f"  {name}: {before[name]:,} after the warm-up, {after[name]:,} at the end")
    checks = {
        "every request ended whole or with a clear error": not run.outcomes["FAULT"],
        "most requests ended whole": run.outcomes["whole"] > options.requests / 2,
        "memory is level": after["memory"] - before["memory"] <= MOST_GROWTH,
        "descriptors are level": after["descriptors"] <= before["descriptors"],
        "no process is left": not after["processes"],
        "the log has no traceback": "Traceback" not in server.log(),
    }
    for claim, holds in checks.items():
        print("ok  " if holds else "FAIL", claim)
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--calm", type=int, default=50, help="requests from one disturbance to the next")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the models and the server's log here")
    options = parser.parse_args()
    models = {name: {"path": chatml(*script(name)), "context": CONTEXTS[0]} for name in MODELS}
    with tempfile.TemporaryDirectory() as scratch, serve(options.folder or Path(scratch), models) as server:
        return 0 if asyncio.run(soak(server, options)) else 1


if __name__ == "__main__":
    sys.exit(main())
