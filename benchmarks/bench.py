"""Races llamaserve against llama-server, prints a table, and draws the README's chart. Run nothing else meanwhile."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.peer import build_peer
from benchmarks.race import print_head, print_row, race, restart
from benchmarks.servers import llama_server, llamaserve
from benchmarks.workloads import WORKLOADS
from scripts.published_models import real_model

ROOT = Path(__file__).parent.parent
REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
NAMES = [*WORKLOADS, "restart"]
CHART_QUANT = "Q4_0"
QUICK = ("prose", "edit", "extract")  # these get three times the rounds, and the tuned peer too
TUNED = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "15")


def main() -> None:
    options = _options()
    model, program = real_model(f"{REPO}:{options.quant}"), options.peer or build_peer()
    names = sorted((name for name in options.only if name in WORKLOADS), key=lambda name: name not in QUICK)
    print_head()
    results = []
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        starts = [llamaserve(model, cache), llama_server(program, model), llama_server(program, model, *TUNED)]
        racers = [stack.enter_context(start) for start in starts[: 3 if options.quant == CHART_QUANT else 2]]
        servers = [racer.server for racer in racers]
        for name in names:
            field, rounds = (servers, 3 * options.rounds) if name in QUICK else (servers[:2], options.rounds)
            results.append(race(WORKLOADS[name], field, rounds, options.seed))
            print_row(results[-1])
        (front, *workers), peer = racers[0].peak_megabytes(), sum(racers[1].peak_megabytes())
    if "restart" in options.only:
        print_row(restart(model, min(options.rounds, 3), options.seed))
        print("\nrestart compares llamaserve with its own cold time.")
    print(f"\nPeak memory: front {front:.0f} MB, worker {sum(workers):.0f} MB; llama-server {peer:.0f} MB.")
    if options.quant == CHART_QUANT and len(results) == len(WORKLOADS):
        title = f"Speed as a multiple of llama-server's (SmolLM2-360M {CHART_QUANT}, CPU)"
        (ROOT / "docs" / "speed.svg").write_text(draw(title, {r.workload: r.speedup() for r in results}))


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
