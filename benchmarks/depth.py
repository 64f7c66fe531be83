"""The time of a token as a conversation grows, beside llama-server's and beside what the memory's bandwidth allows."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.chart import DOCS, draw_lines
from benchmarks.race import Bench
from benchmarks.servers import llama_server, llamaserve
from benchmarks.workloads import MANUAL, SAMPLED, Server, essay, ms_per_token
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.cores import usable_cores
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.planning.planner import Planner

CHARACTERS = range(0, 30001, 6000)
REPLY_TOKENS = 32


def read_bandwidth() -> float:
    """Bytes a second, as all cores read a gigabyte. It is the best of ten tries, since a step can do no better."""
    parts = [np.ones(2**28 // usable_cores(), np.int32) for _ in range(usable_cores())]
    seconds = []
    with ThreadPoolExecutor(len(parts)) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return sum(part.nbytes for part in parts) / min(seconds)


def depth(bench: Bench) -> None:
    def reply(server: Server, characters: int, seed: int):
        question = f"Now forget that. {essay(random.Random(seed))}"
        options = {"seed": seed, "extra_body": {"ignore_eos": True}, **SAMPLED}
        return server.chat(question, REPLY_TOKENS, MANUAL[:characters] or "Be helpful.", **options)

    plan = Planner(bench.cache).plan(ModelSpec(name="m", gpu_layers=0), ModelFiles.of(bench.model))
    bandwidth, rng = read_bandwidth(), random.Random(bench.seed)
    lines = {"llama-server": [], "llamaserve": [], "memory's limit": []}
    print(f"\nThe memory reads at {bandwidth / 1e9:.1f} GB/s.\n\n| Tokens | {' | '.join(lines)} |\n{'|---' * 4}|")
    with llamaserve(bench.model, bench.cache) as ours, llama_server(bench.peer, bench.model) as peer:
        for characters in CHARACTERS:
            seeds = [rng.getrandbits(30) for _ in range(min(bench.rounds, 3))]
            rounds = [[reply(racer.server, characters, seed) for racer in (peer, ours)] for seed in seeds]
            tokens = rounds[0][1].prompt_tokens
            step_bytes = plan.host.weights + plan.host.kv * tokens / plan.options.context
            times = [statistics.median(map(ms_per_token, column)) for column in zip(*rounds, strict=True)]
            for line, milliseconds in zip(lines.values(), [*times, 1000 * step_bytes / bandwidth], strict=True):
                line.append((tokens, milliseconds))
            print(f"| {tokens} | {' | '.join(f'{line[-1][1]:.1f}' for line in lines.values())} |", flush=True)
    if bench.is_charted:
        title = "Milliseconds a token, by the tokens in the conversation (SmolLM2-360M Q4_0, CPU)"
        (DOCS / "depth.svg").write_text(draw_lines(title, lines))
