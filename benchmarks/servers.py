"""Starts the racers on loopback, each at its defaults unless flags are given."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil

from benchmarks.workloads import Server

TUNED = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "4", "--spec-ngram-simple-size-m", "15")


@dataclass(frozen=True)
class Racer:
    server: Server
    process: psutil.Process

    def peak_megabytes(self) -> list[float]:
        """Of the server's process, then of each of its children."""
        return [peak_bytes(process) / 1e6 for process in (self.process, *self.process.children(recursive=True))]


def llamaserve(model: Path, cache: Path, *flags: str, **keys: object) -> AbstractContextManager[Racer]:
    """`keys` go in the model's catalog entry."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=cache, delete=False) as catalog:
        json.dump({"models": {model.stem: {"path": model, **keys}}}, catalog, default=str)
    command = [sys.executable, "-m", "llamaserve", "serve", "--catalog", catalog.name, *flags]
    return _started(command, model.stem, {"LLAMASERVE_CACHE_DIR": str(cache)})


def llama_server(program: Path, model: Path, *flags: str) -> AbstractContextManager[Racer]:
    return _started([str(program), "--model", str(model), *flags], model.stem, {})


@contextmanager
def _started(command: list[str], model: str, environment: dict[str, str]) -> Iterator[Racer]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), model)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)], env=os.environ | environment, stdout=log, stderr=log
        )
        try:
            while not _answers(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield Racer(server, psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


def _answers(server: Server) -> bool:
    with suppress(openai.APIError):
        try:
            return bool(server.chat("Hello", 4))
        except (openai.BadRequestError, openai.InternalServerError):  # still loading, or not a chat model
            return bool(server.embed(["Hello"]))
    return False


def peak_bytes(process: psutil.Process) -> int:
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    return process.memory_info().rss  # where the system keeps no peak
