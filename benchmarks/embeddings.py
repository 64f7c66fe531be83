"""Races /v1/embeddings against llama-server on all-MiniLM-L6-v2, and compares the vectors."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.race import Bench, print_row, race
from benchmarks.servers import llama_server, llamaserve
from benchmarks.workloads import Server, document
from scripts.published_models import real_model

SENTENCE, PASSAGE = 70, 480  # characters


def _time(server: Server, rng: random.Random, requests: int, texts: int, characters: int, clients: int = 1) -> float:
    """ms a text"""
    batches = [[document(rng, characters) for _ in range(texts)] for _ in range(requests)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(server.embed, batches))
    return 1000 * (time.perf_counter() - start) / (requests * texts)


def batched_sentences(server: Server, rng: random.Random) -> float:
    return _time(server, rng, 2, 64, SENTENCE)


def batched_passages(server: Server, rng: random.Random) -> float:
    return _time(server, rng, 1, 16, PASSAGE)


def single_sentences(server: Server, rng: random.Random) -> float:
    return _time(server, rng, 64, 1, SENTENCE)


def four_clients(server: Server, rng: random.Random) -> float:
    return _time(server, rng, 64, 1, SENTENCE, clients=4)


def embeddings(bench: Bench) -> None:
    model = real_model("sentence-transformers/all-MiniLM-L6-v2")
    with llamaserve(model, bench.cache) as ours, llama_server(bench.peer, model, "--embeddings") as peer:
        for workload in (batched_sentences, batched_passages, single_sentences, four_clients):
            print_row(race(workload, [ours.server, peer.server], 3 * bench.rounds, bench.seed))
        rng = random.Random(0)
        texts = [document(rng, rng.randrange(10, PASSAGE)) for _ in range(100)]
        pairs = zip(ours.server.embed(texts), peer.server.embed(texts), strict=True)
        print(f"Lowest cosine of 100: {min(1 - math.dist(*pair) ** 2 / 2 for pair in pairs):.6f}")  # of unit vectors
