"""A request's time as the disk cache fills: `python -m benchmarks.disk_cache [--files N]`.

The model is tiny, and each request starts a new conversation, so the time is that of searching and writing the cache.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import httpx

from tests.support.scripts import chatml
from tests.support.server import serve

SAMPLE = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=4000)
    wanted, chance = parser.parse_args().files, random.Random(0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve(Path(scratch), {"m": chatml("Hi.")}, "--disk-cache", "10GB", env={"LLAMASERVE_RAM_CACHE": "0"}) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):

        def seconds() -> float:
            body = {"prompt": chance.randbytes(40).hex(), "max_tokens": 1}
            return client.post("/v1/completions", json=body).raise_for_status().elapsed.total_seconds()

        seconds()  # loads the model
        (worker,) = server.workers()
        print("| Files in the cache | Median request | Worker's CPU time a request |\n|---|---|---|")
        for batch in range(wanted // SAMPLE + 1):
            files = len(list(Path(scratch, "cache/prompts").glob("*.kv")))
            before, median = sum(worker.cpu_times()[:2]), statistics.median(seconds() for _ in range(SAMPLE))
            cpu = (sum(worker.cpu_times()[:2]) - before) / SAMPLE
            if batch % 5 == 0:
                print(f"| {files:,} | {median * 1000:.1f} ms | {cpu * 1000:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
