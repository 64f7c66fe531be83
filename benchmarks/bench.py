"""Races llamaserve against llama-server, prints tables, and draws the docs' charts. Run nothing else meanwhile."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.chart import DOCS, draw_bars
from benchmarks.depth import depth
from benchmarks.embeddings import embeddings
from benchmarks.peer import build_peer
from benchmarks.pictures import pictures
from benchmarks.race import Bench, print_head, print_row, race
from benchmarks.scenarios import SCENARIOS
from benchmarks.servers import TUNED, llama_server, llamaserve
from benchmarks.workloads import WORKLOADS
from scripts.published_models import real_model

REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
OTHERS = SCENARIOS | {"depth": depth, "embeddings": embeddings, "pictures": pictures}
NAMES = [*WORKLOADS, *OTHERS]
CHART_QUANT = "Q4_0"
QUICK = ("prose", "edit", "extract")  # these get three times the rounds, and the tuned peer too


def main() -> None:
    options = _options()
    with tempfile.TemporaryDirectory() as cache:
        model, program = real_model(f"{REPO}:{options.quant}"), options.peer or build_peer()
        bench = Bench(model, program, Path(cache), options.rounds, options.seed, options.quant == CHART_QUANT)
        print_head()
        if names := sorted((name for name in options.only if name in WORKLOADS), key=lambda name: name not in QUICK):
            _race_workloads(bench, names)
        for name in (name for name in options.only if name in OTHERS):
            OTHERS[name](bench)


def _race_workloads(bench: Bench, names: list[str]) -> None:
    model, results = bench.model, []
    with ExitStack() as stack:
        starts = [
            llamaserve(model, bench.cache),
            llama_server(bench.peer, model),
            llama_server(bench.peer, model, *TUNED),
        ]
        racers = [stack.enter_context(start) for start in starts[: 3 if bench.is_charted else 2]]
        servers = [racer.server for racer in racers]
        for name in names:
            field, rounds = (servers, 3 * bench.rounds) if name in QUICK else (servers[:2], bench.rounds)
            results.append(race(WORKLOADS[name], field, rounds, bench.seed))
            print_row(results[-1])
        (front, *workers), peer = racers[0].peak_megabytes(), sum(racers[1].peak_megabytes())
    print(f"Peak memory: front {front:.0f} MB, worker {sum(workers):.0f} MB; llama-server {peer:.0f} MB.")
    if bench.is_charted and len(results) == len(WORKLOADS):
        title = f"Speed as a multiple of llama-server's (SmolLM2-360M {CHART_QUANT}, CPU)"
        (DOCS / "speed.svg").write_text(draw_bars(title, {r.workload: r.speedup() for r in results}))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quant", default=CHART_QUANT)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="a llama-server that is already built")
    parser.add_argument("--seed", type=int, default=time.time_ns(), help="new by default, so no cache has the texts")
    return parser.parse_args()


if __name__ == "__main__":
    main()
