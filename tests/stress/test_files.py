"""Files that change, or can't be written, under a running server."""

import json
import os
import shutil
import threading
import time

import httpx
import psutil
import pytest

from llamaserve.scheduler.caching.snapshots import Snapshot
from llamaserve.scheduler.tokens import Tokens
from llamaserve.worker.snapshot_files import write_snapshot
from tests.support.random_models import write_random_model, write_split
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.slow

on_posix = pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="uses Linux's limits and counters of another process")
NO_RAM_CACHE = {"LLAMASERVE_RAM_CACHE": "0"}
LONG = "A prompt that is long enough for the disk cache to keep it."


def complete(server, model="m", **fields):
    body = {"model": model, "prompt": LONG, "temperature": 0, "max_tokens": 20} | fields
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json()


def text(server, model="m"):
    return complete(server, model)["choices"][0]["text"]


@on_posix
def test_a_replaced_second_part_reloads_the_model_and_misses_the_disk_cache(tmp_path):
    old, new = (write_split(write_random_model(tmp_path / f"{seed}.gguf", "llama", seed=seed)) for seed in (0, 1))
    with serve(tmp_path, {"m": old[0]}, "--disk-cache", "100MB") as server:
        before = text(server)
        new[1].replace(old[1])
        after = complete(server)
        assert after["choices"][0]["text"] != before and after["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert "since its files have changed" in server.log()


@on_posix
@pytest.mark.parametrize("mode", ["wb", "r+b"], ids=["as cp does", "without truncating"])
def test_overwriting_in_place_ends_running_replies_with_the_cause(tmp_path, mode):
    chatml(" other", " words", loop_from=0, context=10**5).write(other := tmp_path / "other.gguf")
    with serve(
        tmp_path, {"m": {"path": chatml(" tick", " tock", loop_from=0, context=10**5), "context": 10**5}}
    ) as server:
        body = {"prompt": "Go", "stream": True, "loop_guard": False}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
            next(chunks)
            with (tmp_path / "m.gguf").open(mode) as file:
                file.write(other.read_bytes())
            *said, last = chunks
        assert "m.gguf was overwritten" in last["error"]["message"]
        assert set("".join(chunk["choices"][0]["text"] for chunk in said).split()) <= {"tick", "tock"}
        assert text(server).startswith(" other words")


def test_a_file_that_is_still_being_written_is_not_loaded(tmp_path):
    with serve(tmp_path, {"m": chatml("Whole.")}) as server:
        is_done = threading.Event()

        def write_on():
            while not is_done.wait(0.05):
                os.utime(tmp_path / "m.gguf")

        os.utime(tmp_path / "m.gguf")  # the request may come before the thread's first turn
        (writer := threading.Thread(target=write_on)).start()
        refusal = complete(server)
        is_done.set()
        writer.join()
        assert "still being written" in refusal["error"]["message"] and "Loading" not in server.log()
        assert text(server) == "Whole."


def test_a_cache_folder_that_cannot_be_written_is_done_without_and_named_once(tmp_path):
    (tmp_path / "cache").touch()  # permissions would not stop root
    with serve(tmp_path, {"m": chatml("One."), "n": chatml("Two.")}, "--disk-cache", "100MB") as server:
        assert [text(server, name) for name in "mnm"] == ["One.", "Two.", "One."]
        assert server.log().count("can't be written") == 1


@on_linux
def test_a_cache_folder_that_is_full_is_done_without_and_named_once(tmp_path):
    import resource

    with serve(tmp_path, {"m": chatml("One.")}, "--disk-cache", "100MB", env=NO_RAM_CACHE) as server:
        assert text(server) == "One."
        server.workers().pop().rlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # writes then fail, as on a full disk
        for number in range(12):
            assert complete(server, prompt=f"{number} {LONG}")["choices"][0]["text"] == "One."
        httpx.post(f"{server.url}/api/generate", json={"keep_alive": 0}, timeout=120)
        assert server.log().count("can't be written") == 1
        assert not list((tmp_path / "cache/prompts").glob("*.part"))


@on_linux
def test_among_thousands_of_cached_files_a_request_reads_only_its_own(tmp_path):
    with serve(tmp_path, {"m": chatml("One.")}, "--disk-cache", "100MB") as server:
        text(server)
        httpx.post(f"{server.url}/api/generate", json={"keep_alive": 0}, timeout=120)
        (own,) = (tmp_path / "cache/prompts").glob("*.kv")
        for number in range(3000):
            with own.with_name(f"{own.name.partition('-')[0]}-{number}.kv").open("wb") as file:
                write_snapshot(file, Snapshot(Tokens(list(f"{LONG[:20]}{number}.".encode())), b"state", {}))
        complete(server, prompt="Go")
        (worker,) = server.workers()
        before = worker.io_counters().read_count
        assert complete(server)["usage"]["prompt_tokens_details"]["cached_tokens"] >= len(LONG) - 1
        assert worker.io_counters().read_count - before < 100


def test_one_model_s_card_waits_for_no_other_among_200(tmp_path):
    (folder := tmp_path / "many").mkdir()
    chatml("Hi.").write(folder / "m000.gguf")
    for number in range(1, 200):
        shutil.copy(folder / "m000.gguf", folder / f"m{number:03}.gguf")
    with serve(tmp_path, {}) as server:
        server.catalog.write_text("folders: many")
        assert len(httpx.get(f"{server.url}/api/tags", timeout=60).json()["models"]) == 200
        shown = httpx.post(f"{server.url}/api/show", json={"model": "m199"}, timeout=60).json()
        assert shown["details"]["family"] == "llama"
        assert len(list((tmp_path / "cache/dry-loads").rglob("*.json"))) < 100


def test_a_file_that_could_not_be_described_once_is_tried_again(tmp_path):
    with serve(tmp_path, {"m": chatml("Hi.")}) as server:
        shown = []

        def show():
            shown.append(httpx.post(f"{server.url}/api/show", json={}, timeout=60).json()["details"]["family"])

        (asking := threading.Thread(target=show)).start()
        for child in wait_until(psutil.Process(server.process.pid).children):
            time.sleep(0.05)
            child.terminate()
        asking.join()
        show()
        assert shown == ["unknown", "llama"]
