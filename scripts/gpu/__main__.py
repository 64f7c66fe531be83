"""Builds the engine for this machine's GPU, tests and times offloading on it, and prints one table.

Each step keeps its rows, so that steps can be run one at a time, and the table has all that have run.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import generated, offload
from benchmarks.offload import Row
from llamaserve.install.compiled import own_flags
from llamaserve.install.kernels import set_up_kernels
from llamaserve.registry.probe import find_devices
from scripts import on_lavapipe
from scripts.gpu import build
from scripts.set_up import ROOT

RESULTS = build.HOME / "results"


def build_engine(options: argparse.Namespace) -> list[Row]:
    flags = on_lavapipe.vulkan_flags() if options.lavapipe else build.backend_flags()
    build.build_engine(build.find_source(options.source), [*flags, *shlex.split(own_flags())])
    devices = find_devices()
    set_up_kernels(print)
    found = ", ".join(f"{device.name}, {device.description}" for device in devices)
    return [Row("The engine's GPUs", found or "none: check the driver", passed=bool(devices))]


def build_server(_: argparse.Namespace) -> list[Row]:
    build.build_server()
    return [Row("llama-server", "built")]


def run_tests(_: argparse.Namespace) -> list[Row]:
    report = RESULTS / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", f"--junit-xml={report}"]
    status = subprocess.call(command, cwd=ROOT, env=os.environ | {"TESTS_NEED_GPU": "1"})
    counts = ElementTree.parse(report).find("testsuite").attrib
    result = ", ".join(f"{counts[name]} {name}" for name in ("tests", "failures", "errors", "skipped"))
    return [Row("The `gpu` tests", result, passed=not status)]


def check_plans(options: argparse.Namespace) -> list[Row]:
    return [row for kind in generated.KINDS for row in offload.check_plans(_model(kind, options))]


def race(kind: str, options: argparse.Namespace) -> list[Row]:
    if not build.SERVER.exists():
        sys.exit("llama-server is not built. Run the step `server` first.")
    return offload.race_offloaded(_model(kind, options), build.SERVER, options.rounds)


def _model(kind: str, options: argparse.Namespace) -> Path:
    return generated.find_or_write(build.HOME / "models", kind, small=options.lavapipe)


STEPS: dict[str, Callable[[argparse.Namespace], list[Row]]] = {
    "engine": build_engine,
    "server": build_server,
    "tests": run_tests,
    "plans": check_plans,
    **{kind: partial(race, kind) for kind in generated.KINDS},
}


def print_table() -> bool:
    """Prints the rows of every step that has run, and returns whether all passed."""
    print("\n| Step | Seconds | What | Result | Passed |\n|---|---|---|---|---|")
    passed = True
    for step in STEPS:
        path = RESULTS / f"{step}.json"
        seconds, rows = json.loads(path.read_bytes()) if path.exists() else ("", [])
        for row in map(Row._make, rows):
            print(f"| {step} | {seconds} | {row.what} | {row.result} | {'yes' if row.passed else 'NO'} |")
            passed &= row.passed
        if not rows:
            print(f"| {step} | | | not run | |")
    return passed


def main() -> None:
    options = _options()
    if options.lavapipe:
        on_lavapipe.use_lavapipe()
    sys.path.insert(0, str(build.ENGINE))
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (build.ENGINE, ROOT)))
    RESULTS.mkdir(parents=True, exist_ok=True)
    for step in options.steps or STEPS:
        if step != "engine" and not build.ENGINE.exists():
            sys.exit("The engine is not built. Run the step `engine` first.")
        result, start = RESULTS / f"{step}.json", time.monotonic()
        result.unlink(missing_ok=True)
        print(f"\nStep {step} ...", flush=True)
        rows = STEPS[step](options)
        result.write_text(json.dumps([round(time.monotonic() - start), rows]))
    sys.exit(0 if print_table() else 1)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; all by default")
    parser.add_argument("--source", type=Path, help="llama-cpp-python's unpacked source package; else it is downloaded")
    parser.add_argument("--rounds", type=int, default=3, help="of each race")
    parser.add_argument("--lavapipe", action="store_true", help="use Mesa's software device, and small models")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()!r}; the steps are {', '.join(STEPS)}")
    return options


if __name__ == "__main__":
    main()
