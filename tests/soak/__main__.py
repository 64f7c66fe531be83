"""Many mixed requests against a server that is being disturbed: `python -m tests.soak [--requests N]`.

Clients disconnect and read slowly while files are replaced, the catalog is edited and workers are killed or frozen.
Each request must get its own reply or a clear error, and the server must end with the memory, descriptors and processes
that it began with.
"""

import argparse
import asyncio
import random
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

from tests.soak.disturbances import Disturbances, unload
from tests.soak.exchange import Ask, Fault, frames_of, judge
from tests.soak.models import Models
from tests.soak.recorded_asks import Recorded
from tests.soak.scripted_asks import text_ask, tool_ask
from tests.support.server import Server, serve

MOST_GROWTH = 20 * 2**20  # bytes, from the end of the warm-up to the end of the run
PATIENCE = 120  # seconds of silence that count as a hang
STALL_SECONDS = 2
MOST_IDLE_TEMPLATE_PROCESSES = 4


class Soak:
    def __init__(self, server: Server, models: Models, options: argparse.Namespace) -> None:
        self._server, self._models, self._options = server, models, options
        self._chance, recorded = random.Random(options.seed), Recorded(server.url)
        self._shares = {
            partial(text_ask, models=models): 5,
            recorded.chat_ask: 3,
            tool_ask: 1,
            recorded.embedding_ask: 1,
        }
        self.disturbances = Disturbances(server, models, self._chance)
        self.outcomes: Counter[str] = Counter()
        self.whole: Counter[str] = Counter()  # by kind of request

    async def run(self, requests: int) -> dict[str, int]:
        """Returns what the front then holds, with no model loaded and no client connected."""
        numbers, clients = iter(range(1, requests + 1)), self._options.clients

        async def one_client() -> None:
            for number in numbers:
                if number % self._options.calm == 0:
                    await self.disturbances.next(client)
                (make,) = self._chance.choices(list(self._shares), list(self._shares.values()))
                await self._send(client, make(self._chance))

        # The server closes an idle connection after 5 s, which a request sent at that moment would take for a fault.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=clients, keepalive_expiry=2)
        async with httpx.AsyncClient(
            base_url=self._server.url, timeout=PATIENCE, limits=limits, trust_env=False
        ) as client:
            await asyncio.gather(*(one_client() for _ in range(clients)))
            for model in self._models.entries:
                await unload(client, model)
        return await self._at_rest()

    async def _send(self, client: httpx.AsyncClient, ask: Ask) -> None:
        try:
            outcome = judge(ask, await frames_of(client, ask))
        except (Fault, httpx.HTTPError) as fault:
            outcome = "FAULT"
            print(f"FAULT: {fault!r}", file=sys.stderr)
        self.outcomes[outcome] += 1
        self.whole[ask.kind] += outcome == "whole"

    async def _at_rest(self) -> dict[str, int]:
        front, deadline = psutil.Process(self._server.process.pid), time.monotonic() + 20
        while leftovers(front) and time.monotonic() < deadline:
            await asyncio.sleep(0.5)
        await asyncio.sleep(0.5)
        descriptors = front.num_handles() if sys.platform == "win32" else front.num_fds()
        descriptors -= 2 * sum(map(runs_templates, front.children()))  # each has a pipe in and a pipe out
        return {"memory": front.memory_info().rss, "descriptors": descriptors, "processes": len(leftovers(front))}


def runs_templates(child: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return child.cmdline()[-1:] == ["llamaserve.chat.rendering.jinja_process"]
    return False


def leftovers(front: psutil.Process) -> list[psutil.Process]:
    """Returns the server's children, apart from the few template processes that it keeps for the next request."""
    children = front.children()
    kept = [child for child in children if runs_templates(child)][:MOST_IDLE_TEMPLATE_PROCESSES]
    return [child for child in children if child not in kept]


async def soak(server: Server, models: Models, options: argparse.Namespace) -> bool:
    run, began, warm_up = Soak(server, models, options), time.monotonic(), options.requests // 5
    before = await run.run(warm_up)
    after = await run.run(options.requests - warm_up)

    print(f"{options.requests} requests from {options.clients} clients in {time.monotonic() - began:.0f} s")
    whole = [(f"whole, {kind}", count) for kind, count in sorted(run.whole.items())]
    for name, count in (*run.outcomes.most_common(), *whole, *run.disturbances.counts.items()):
        print(f"  {name}: {count}")
    for name in before:
        print(f"  {name}: {before[name]:,} after the warm-up, {after[name]:,} at the end")
    counts, ends = run.disturbances.counts, re.findall(r" ERROR .*?' (died|timed out)", server.log())
    checks = {
        "every request got its own reply or a clear error": not run.outcomes["FAULT"],
        "most requests ended whole, and some of each kind": run.outcomes["whole"] > options.requests / 2
        and all(run.whole.values()),
        "no worker died or timed out by itself": ends.count("died") <= counts["kill_worker"]
        and ends.count("timed out") <= counts["freeze_worker"],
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
    with tempfile.TemporaryDirectory() as scratch:
        models = Models((options.folder or Path(scratch)).absolute())
        impatient = {"LLAMASERVE_STALL_SECONDS": str(STALL_SECONDS)}
        with serve(models.folder, models.entries, "--disk-cache", "20MB", env=impatient) as server:
            return 0 if asyncio.run(soak(server, models, options)) else 1


if __name__ == "__main__":
    sys.exit(main())
