"""The real server as a process: its faults, its swaps and its way out."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.hub import stand_in_hub
from tests.support.scripts import chatml
from tests.support.server import llamaserve, serve, wait_until, write_catalog

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
WORDS = [f" w{i}" for i in range(600)]
ENDLESS = {"path": chatml("a", "b ", loop_from=0, context=131072), "context": 131072, "loop_guard": False}
MODELS = {"endless": ENDLESS, "hello": chatml("Hi."), "tight": chatml(*WORDS, context=768)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("serve"), MODELS) as server:
        yield server


def say(server, model, **options):
    reply = server.openai.chat.completions.create(model=model, **{"messages": HELLO} | options)
    return reply.choices[0].message.content


def begin(server, model, **options):
    """A stream whose first token has come."""
    stream = server.openai.chat.completions.create(model=model, messages=HELLO, stream=True, **options)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return stream


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_worker_fails_its_own_request_and_is_loaded_again(server):
    say(server, "hello")
    bystanders = server.workers()
    stream = begin(server, "endless")
    (worker,) = server.workers() - bystanders
    worker.kill()
    with pytest.raises(openai.APIError, match="worker of 'endless' died") as error:
        list(stream)
    assert error.value.code == "worker_died"
    assert say(server, "endless", max_tokens=2) == "ab "
    assert bystanders < server.workers()


def test_a_worker_killed_while_idle_costs_no_request(server):
    say(server, "hello")
    for worker in server.workers():
        worker.kill()
    assert say(server, "hello") == "Hi."


def test_twelve_long_replies_share_a_small_context_and_all_arrive_whole(server):
    def ask(number):
        return say(server, "tight", messages=[{"role": "user", "content": f"{number}: go"}], temperature=0)

    with ThreadPoolExecutor(4) as clients:
        assert [reply.split() for reply in clients.map(ask, range(12))] == ["".join(WORDS).split()] * 12


@pytest.mark.skipif(os.name == "nt", reason="it holds a reply by suspending its worker, which Wine does not do")
def test_an_edit_takes_effect_while_a_reply_runs_on(tmp_path):
    with serve(tmp_path, {"m": ENDLESS}) as server, begin(server, "m", max_tokens=10_000) as stream:
        (old,) = server.workers()
        old.suspend()
        write_catalog(tmp_path, {"m": {"path": tmp_path / "m.gguf", "context": 512, "idle_unload": "1s"}})
        assert say(server, "m", max_tokens=2) == "ab "
        assert server.openai.models.retrieve("m").context_length == 512
        old.resume()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        wait_until(lambda: not server.workers())

        server.catalog.write_text("models: [")
        server.wait_for_log("last good catalog")
        assert say(server, "m", max_tokens=2) == "ab "


def test_a_killed_server_leaves_no_worker(tmp_path):
    with serve(tmp_path, {"endless": ENDLESS, "hello": chatml("Hi.")}, "hello") as server, begin(server, "endless"):
        server.wait_for_log("Loaded hello")
        workers = server.workers()
        assert len(workers) == 2
        server.process.kill()
        wait_until(lambda: all(map(is_gone, workers)))


def test_a_server_killed_in_the_middle_of_a_load_leaves_no_worker(tmp_path):
    with serve(tmp_path, {"m": ENDLESS}, "m") as server:
        (worker,) = wait_until(server.workers)
        server.process.kill()
        wait_until(lambda: is_gone(worker))


def test_stopping_lets_a_reply_finish(tmp_path):
    with serve(tmp_path, {"m": ENDLESS}) as server, begin(server, "m", max_tokens=2000) as stream:
        (worker,) = server.workers()
        worker.suspend()
        server.ask_to_stop()
        server.wait_for_log("Stopping")
        worker.resume()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
        assert server.process.wait(60) == 0
        assert is_gone(worker)


def test_a_reply_that_outlasts_the_grace_is_told_why_and_the_cache_is_saved(tmp_path):
    grace = {"LLAMASERVE_SHUTDOWN_SECONDS": "0"}
    with serve(tmp_path, {"m": ENDLESS}, "--disk-cache", "100MB", env=grace) as server:
        say(server, "m", messages=[{"role": "user", "content": "long " * 200}], max_tokens=1)
        stream = begin(server, "m")
        server.ask_to_stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()
    assert any(path.is_file() for path in (tmp_path / "cache" / "prompts").rglob("*"))


def test_a_stalled_download_does_not_delay_the_exit(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"], hub.stall_at = {"m.gguf": b"GGUF" * 999}, 2000
        with serve(tmp_path, {"m": {"hf": "o/m"}}, "m") as server:
            wait_until(lambda: hub.downloads)
            server.ask_to_stop()
            assert server.process.wait(60) == 0


def test_a_port_in_use_is_one_line(server):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = llamaserve("serve", "--catalog", server.catalog, "--port", port)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"error: Port {port} is in use. Stop what holds it, or choose another with --port.\n"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--host", "0.0.0.0"], "--no-auth"), (["--disk-cache", "lots"], "--disk-cache"), (["gone.gguf"], "gone.gguf")],
)
def test_a_mistake_ends_the_command_with_one_line(server, flags, complaint):
    result = llamaserve("serve", "--catalog", server.catalog, "--port", 0, *flags)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert complaint in line


def test_the_front_is_small_and_never_loads_the_engine(server):
    say(server, "hello")
    assert psutil.Process(server.process.pid).memory_info().rss < 120e6
    command = [sys.executable, "-X", "importtime", "-m", "llamaserve", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [name for name in ("llama_cpp", "numpy", "starlette", "huggingface_hub") if name in imports] == []


def test_the_log_level_decides_what_is_logged(server, tmp_path):
    with serve(tmp_path, {"hello": chatml("Hi.")}, "--log-level", "debug") as talkative:
        say(talkative, "hello")
        talkative.wait_for_log("hello: llama_model_loader")  # from the worker's standard error
    say(server, "hello")
    assert " DEBUG " not in server.log()
