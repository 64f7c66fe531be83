"""What large requests cost the front: `python -m benchmarks.limits [WORD...]`, where a word picks rows. Linux only.

Each row has a server of its own, whose front is capped at 2 GB. It gets a usual request, one of ten times the size, the
largest that its limits let in and the first that they refuse. The models are tiny, and a time is the best of several,
so the prompt cache leaves little but the server's own work.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.large_requests import CHAT, SHAPES, Shape, pictures
from benchmarks.servers import peak_bytes
from llamaserve.app import ROUTES
from tests.support.checkpoints import bert_repo
from tests.support.projectors import empty_png, write_seeing_model
from tests.support.puppet import Puppet
from tests.support.scripts import AGENT
from tests.support.server import serve

CAP = 2 * 10**9
NOISE_MB = 2  # less growth than this can't be measured
REPEATS = 5


@dataclass(frozen=True)
class Cost:
    status: int
    reply: str  # its beginning
    seconds: float
    megabytes: float  # the front's peak so far, above what it held at the start
    health_seconds: float  # the longest wait for /health meanwhile

    def __str__(self) -> str:
        return f"{self.status}, {self.seconds * 1000:,.0f} ms, {self.megabytes:,.0f} MB"


class Front:
    def __init__(self, client: httpx.Client, process: psutil.Process, shape: Shape) -> None:
        self._client, self._process, self._shape = client, process, shape
        self._send(shape.body(1))  # loads the model first, so that its worker does not inherit the cap
        process.rlimit(resource.RLIMIT_DATA, (CAP, CAP))
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # starts the peak afresh
        self._at_start = peak_bytes(process)

    def cost(self, size: int, repeats: int = 1) -> Cost:
        # Each is a little larger than the last, or a picture would be decoded only once.
        bodies, waits = [self._shape.body(size + repeat * (size >= 100)) for repeat in range(repeats)], [0.0]
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(lambda: min(map(self._send, bodies), key=lambda each: each.elapsed))
            while repeats == 1 and not wait([sent], 0.05).done:
                began = time.perf_counter()
                self._client.get("/health").raise_for_status()
                waits.append(time.perf_counter() - began)
        response, growth = sent.result(), peak_bytes(self._process) - self._at_start
        self._client.get("/health").raise_for_status()
        return Cost(
            response.status_code, response.text[:300], response.elapsed.total_seconds(), growth / 1e6, max(waits)
        )

    def _send(self, body: bytes) -> httpx.Response:
        return self._client.request(self._shape.method, self._shape.path, content=body)


def write_models(folder: Path) -> dict[str, object]:
    markers = ["<|im_start|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    writer = Puppet([" tick", " tock"], AGENT.replace("OPENED", ""), markers, eos="<|im_end|>", context=32768)
    models = {"writer": writer, "seer": write_seeing_model(folder / "seer", "gemma3")}
    for name in ("embedder", "ranker"):
        (folder / name).mkdir()
        models[name] = bert_repo(reranker=name == "ranker").convert(folder / name)
    return models


@contextmanager
def capped(folder: Path, models: dict[str, object], shape: Shape) -> Iterator[Front]:
    with (
        serve(folder, {shape.model: models[shape.model]}) as server,
        httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client,
    ):
        yield Front(client, psutil.Process(server.process.pid), shape)


def faults(usual: Cost, tenfold: Cost, largest: Cost, refused: Cost) -> Iterator[str]:
    if tenfold.seconds > 10 * usual.seconds:
        yield "time grows more than tenfold"
    if tenfold.megabytes > 10 * max(usual.megabytes, NOISE_MB):
        yield "memory grows more than tenfold"
    if tenfold.status != usual.status:
        yield f"ten times the usual got {tenfold.reply}"
    if largest.status >= 500 or "LLAMASERVE_MAX" in largest.reply:
        yield f"the largest got {largest.reply}"
    if refused.status not in (400, 413) or not any(word in refused.reply for word in ("LLAMASERVE_MAX", "at most")):
        yield f"the next got {refused.reply}"


def measure(front: Front, shape: Shape) -> bool:
    largest = shape.largest
    costs = [front.cost(shape.usual * times, REPEATS) for times in (1, 10)] + [front.cost(largest + n) for n in (0, 1)]
    found, health = list(faults(*costs)), f"{max(cost.health_seconds for cost in costs) * 1000:,.0f} ms"
    cells = shape.path, f"{shape.usual:,} to {largest:,} {shape.unit}", *costs, health, "; ".join(found) or "ok"
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return not found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    words = parser.parse_args().words or [""]
    if missing := {route.path for route in ROUTES if route.has_json_body} - {shape.path for shape in SHAPES}:
        raise SystemExit(f"benchmarks/large_requests.py has nothing for {', '.join(sorted(missing))}.")
    print(
        "| Route | Size | Usual | Ten times | Largest | First refused | Slowest /health | Verdict |",
        "|---" * 8 + "|",
        sep="\n",
    )
    with tempfile.TemporaryDirectory() as scratch:
        models, verdicts = write_models(folder := Path(scratch)), []
        for shape in SHAPES:
            if any(word in f"{shape.path} {shape.unit}" for word in words):
                with capped(folder, models, shape) as front:
                    verdicts.append(measure(front, shape))
        with capped(folder, models, Shape(CHAT, "", 1, lambda side: pictures(empty_png(side)), model="seer")) as front:
            cost = front.cost(30_000)
    verdicts.append("max_picture_pixels" in cost.reply and cost.seconds < 1 and cost.megabytes < 100)
    print(f"\nA PNG of 30,000 x 30,000 pixels: {cost}: {'ok' if verdicts[-1] else cost.reply}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
