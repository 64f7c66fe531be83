"""Times servers turn by turn on the same work, so that a noisy machine slows them alike."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Server


@dataclass(frozen=True)
class Bench:
    model: Path
    peer: Path  # llama-server
    cache: Path
    rounds: int
    seed: int
    is_charted: bool  # the model is the one that the charts in the docs show


@dataclass(frozen=True)
class Result:
    workload: str
    times: list[list[float]]  # by server, ours first, then by round

    def median(self, server: int) -> float:
        return statistics.median(self.times[server])

    def speedup(self, over: int = 1) -> float:
        """The median of the round-by-round ratios; above 1, we are faster."""
        return statistics.median(self._ratios(over))

    def middle_half(self) -> tuple[float, float]:
        """Where half of the rounds' ratios lie, which shows how far noise could have moved their median."""
        ratios = sorted(self._ratios(1))
        return ratios[len(ratios) // 4], ratios[-1 - len(ratios) // 4]

    def _ratios(self, over: int) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.times[0], self.times[over], strict=True)]


def race(workload: Callable[[Server, random.Random], float], servers: list[Server], rounds: int, seed: int) -> Result:
    times: list[list[float]] = [[] for _ in servers]
    for turn in range(rounds):
        for index in range(len(servers))[:: -1 if turn % 2 else 1]:
            times[index].append(workload(servers[index], random.Random(f"{seed} {workload.__name__} {turn}")))
    return Result(workload.__name__, times)


def print_head() -> None:
    print("| Workload | llamaserve | llama-server | Speed-up | Middle half | Tuned llama-server | Speed-up |")
    print("|---" * 7 + "|")


def print_row(result: Result) -> None:
    cells = [result.workload, f"{result.median(0):.1f}", f"{result.median(1):.1f}", f"{result.speedup():.2f}x"]
    cells.append("{:.2f} to {:.2f}".format(*result.middle_half()))
    cells += [f"{result.median(2):.1f}", f"{result.speedup(2):.2f}x"] if len(result.times) > 2 else ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)
