"""Holds plans to the engine's real buffers, and races llama-server, with a model wholly and partly on a GPU."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.race import race
from benchmarks.servers import llama_server, llamaserve
from benchmarks.workloads import SAMPLED, Server, document
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions, Plan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.units import format_size
from llamaserve.registry.child import run_in_child
from llamaserve.registry.planning.planner import Planner

_MOST_ERROR = 0.1  # of a plan's bytes on the GPU
_PROMPT_TOKENS, _REPLY_TOKENS = 1024, 128
# A random model repeats itself, which drafts would gain from and the loop guard would end.
_KEYS = {"context": 4096, "kv_cache": "f16", "speculation": "off", "loop_guard": False}


class Row(NamedTuple):
    what: str
    result: str
    passed: bool = True


def check_plans(model: Path) -> Iterator[Row]:
    """Loads each plan, with every placement that could be chosen for it, and compares its bytes on the GPU."""
    with tempfile.TemporaryDirectory() as cache:
        planner = Planner(Path(cache))
        for how, keys, plain in _cases(planner, model):
            for plan in planner.placements(ModelSpec(name=model.stem, **keys), plain):
                real = run_in_child("benchmarks.offload:real_device_bytes", plan.options)
                result = f"planned {format_size(plan.device_bytes)}, real {format_size(real)}"
                passed = abs(plan.device_bytes - real) <= _MOST_ERROR * real
                yield Row(f"{model.stem}, {how}, {plan.placement}", result, passed)


def real_device_bytes(options: LoadOptions) -> int:
    from llamaserve.llama.loading.model import load

    with closing(load(options)) as loaded:
        return sum(loaded.report.device_buffers.values())


def race_offloaded(model: Path, peer: Path, rounds: int) -> list[Row]:
    """llama-server gets the layers and experts of our plain plan, and we may choose another placement in that room."""
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for how, keys, plan in _cases(Planner(Path(cache)), model):
            options = plan.options
            flags = ["-c", options.context, "-ngl", options.gpu_layers, "--n-cpu-moe", options.cpu_experts]
            with llamaserve(model, Path(cache), **keys) as ours, llama_server(peer, model, *map(str, flags)) as theirs:
                for workload in (prompt, reply):
                    race(workload, [ours.server, theirs.server], 1, seed=1)  # a driver compiles kernels at first use
                    result = race(workload, [ours.server, theirs.server], rounds, seed=0)
                    speeds = f"{1 / result.median(0):.0f} against {1 / result.median(1):.0f} tokens a second"
                    rows.append(Row(f"{model.stem}, {how}, {result.workload}", f"{result.speedup():.2f}x: {speeds}"))
    return rows


def prompt(server: Server, rng: random.Random) -> float:
    """Returns the seconds for each token of a new prompt."""
    timing = server.chat(document(rng, _PROMPT_TOKENS).encode("ascii", "ignore").decode(), 1)
    return timing.seconds / timing.prompt_tokens / (1 - timing.cached)


def reply(server: Server, rng: random.Random) -> float:
    """Returns the seconds for each token of a reply after its first."""
    timing = server.chat(f"{rng.random()}", _REPLY_TOKENS, extra_body={"ignore_eos": True}, **SAMPLED)
    return (timing.seconds - timing.arrivals[0]) / (timing.tokens - 1)


def _cases(planner: Planner, model: Path) -> Iterator[tuple[str, dict, Plan]]:
    """Yields the catalog keys and the plan for the whole model on the GPU, and for half of its weights."""
    files = ModelFiles.of(model)
    whole = planner.plan(ModelSpec(name=model.stem, **_KEYS), files)
    yield "wholly offloaded", _KEYS, whole
    keys = _KEYS | {"gpu_memory": whole.device_bytes - files.size // 2}
    yield "partly offloaded", keys, planner.plan(ModelSpec(name=model.stem, **keys), files)
