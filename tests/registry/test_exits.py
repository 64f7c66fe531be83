"""Each way in which the engine can fail gets its own message, from the real processes, and nothing hangs."""

import os

import openai
import pytest

from llamaserve.core.errors import (
    EngineBroken,
    IllegalInstruction,
    ModelUnavailable,
    RanOutOfMemory,
    TimedOut,
    WorkerDied,
)
from llamaserve.core.files import ModelFiles
from llamaserve.registry.child import run_in_child
from llamaserve.registry.exits import explain_exit
from llamaserve.registry.planning import planner
from tests.support.engines import ILLEGAL_INSTRUCTION, MISSING_LIBRARY, engine_on_path, nvidia_driver
from tests.support.scripts import chatml
from tests.support.server import llamaserve, serve

HELLO = [{"role": "user", "content": "Hello"}]
STUCK = "import time\ndef llama_decode(*_): time.sleep(600)"


@pytest.fixture
def engine(tmp_path, monkeypatch):
    def use(last_lines):
        for name, value in engine_on_path(tmp_path / "engine", last_lines).items():
            monkeypatch.setenv(name, value)

    return use


@pytest.mark.parametrize(
    ("status", "log", "kind", "words"),
    [
        (0xC000001D, "", IllegalInstruction, "illegal instruction"),
        (1, "OSError: [WinError -1073741795] Windows Error 0xc000001d", IllegalInstruction, "illegal instruction"),
        (0xC0000135, "", EngineBroken, "library that the engine needs is missing"),
        (1, "The engine does not load: Library not loaded: @rpath/libggml.dylib", EngineBroken, "missing: Library not"),
        (1, "The engine does not load: undefined symbol: ggml_x", EngineBroken, "does not load: undefined symbol"),
        (3, "CUDA error: out of memory", RanOutOfMemory, "ran out of memory"),
        (3, "vk::Device::allocateMemory: ErrorOutOfDeviceMemory", RanOutOfMemory, "ran out of memory"),
        (0xC0000005, "GGML_ASSERT(n > 0) failed", WorkerDied, "0xc0000005"),
    ],
)
def test_other_systems_deaths_are_told_apart(status, log, kind, words):
    death = explain_exit("It", status, log.encode())
    assert type(death) is kind
    assert words in death.message


@pytest.mark.slow
def test_doctor_runs_a_tiny_model_through_a_worker():
    assert "worker: a tiny model wrote 8 tokens" in llamaserve("doctor").stdout


@pytest.mark.parametrize(
    ("fault", "cause", "fix"),
    [
        (MISSING_LIBRARY, "A library that the engine needs is missing", "engine install"),
        (ILLEGAL_INSTRUCTION, "illegal instruction", "engine install"),
        ("def llama_decode(*_): raise MemoryError", "ran out of memory", "Close other programs"),
    ],
    ids=["library", "instruction", "memory"],
)
@pytest.mark.slow
def test_doctor_names_what_is_wrong_with_the_engine(engine, fault, cause, fix):
    engine(fault)
    result = llamaserve("doctor")
    assert (result.returncode, cause in result.stdout, fix in result.stdout) == (1, True, True), result.stdout
    assert "corrupt" not in result.stdout


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(MISSING_LIBRARY, EngineBroken), ("import os; os._exit(3)", EngineBroken), ("while True: pass", TimedOut)],
)
@pytest.mark.slow
def test_a_sound_file_is_not_blamed_for_the_engine(engine, tmp_path, monkeypatch, fault, kind):
    engine(fault)
    if kind is TimedOut:
        monkeypatch.setattr(planner, "CHILD_SECONDS", 1)
    chatml("Hi").write(tmp_path / "m.gguf")
    with pytest.raises(kind):
        planner.Planner(tmp_path).describe(ModelFiles.of(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ILLEGAL_INSTRUCTION, "illegal instruction"),
        ("import os\ndef llama_decode(*_): os._exit(3)", "exit status 3"),
        (
            f"{STUCK}\nimport threading; T = threading.Timer; threading.Timer = lambda _, *a: T(0.2, *a)",
            "first steps timed out",
        ),
    ],
    ids=["instruction", "crash", "stuck"],
)
@pytest.mark.slow
def test_a_load_that_fails_for_no_lack_of_memory_is_not_tried_again_smaller(engine, tmp_path, fault, words):
    engine(fault)
    with serve(tmp_path, {"m": chatml("Hi")}) as server:
        with pytest.raises(openai.APIStatusError, match=words):
            server.openai.chat.completions.create(model="m", messages=HELLO)
        assert "smaller plan" not in server.log()


def test_any_thread_that_dies_ends_the_worker_and_fails_its_requests_with_the_cause(engine, tmp_path):
    engine(
        "import sys, threading, time\n"
        "def tokenize(*_):\n"
        "    threading.Thread(target=lambda: {}['the cause']).start()\n"
        "    time.sleep(600)\n"
        "if 'llamaserve.worker.serving' in sys.modules: llama_tokenize = tokenize"
    )
    with serve(tmp_path, {"m": chatml("Hi")}) as server, pytest.raises(openai.APIStatusError, match="the cause"):
        server.openai.chat.completions.create(model="m", messages=HELLO)


def test_the_log_names_a_gpu_that_the_engine_does_not_use(tmp_path):
    nvidia_driver(tmp_path / "programs")
    path = f"{tmp_path / 'programs'}{os.pathsep}{os.environ['PATH']}"
    with serve(tmp_path, {}, env={"PATH": path}) as server:
        assert server.wait_for_log("RTX 3060 Laptop GPU is not used.*engine install")


def test_a_process_that_can_not_be_started_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "gone"))
    with pytest.raises(ModelUnavailable, match="A helper process could not be started"):
        run_in_child("os:getpid")
