"""Workers and nodes that freeze or die, and work that nobody waits for."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from tests.support.checkpoints import bert_repo
from tests.support.nodes import node
from tests.support.random_models import write_random_model
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name == "nt", reason="Wine can't suspend a process")]

IMPATIENT = {"LLAMASERVE_STALL_SECONDS": "2"}
ENDLESS = {"path": chatml(" tick", " tock", loop_from=0, context=10**5), "context": 10**5}


def post(server, path="/v1/completions", **body):
    return httpx.post(server.url + path, json={"prompt": "Go", "max_tokens": 2} | body, timeout=120).json()


def last_chunk(server, meanwhile, **fields):
    body = {"prompt": "Go", "stream": True, "loop_guard": False, "ignore_eos": True} | fields
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as response:
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(chunks)
        meanwhile()
        return list(chunks)[-1]


def test_a_frozen_worker_is_killed_and_reported_and_an_idle_one_costs_no_request(tmp_path):
    with serve(tmp_path, {"m": ENDLESS}, env=IMPATIENT) as server:
        error = last_chunk(server, lambda: server.workers().pop().suspend())["error"]
        assert "made no progress" in error["message"] and "frozen" in error["message"]
        assert post(server)["choices"][0]["text"] == " tick tock"
        server.workers().pop().suspend()
        assert post(server)["choices"][0]["text"] == " tick tock"


def test_a_frozen_node_is_named(tmp_path):
    path = write_random_model(tmp_path / "m.gguf", "llama", context=32768)
    with node() as far, serve(tmp_path, {"m": {"path": path, "rpc": [far.address]}}, env=IMPATIENT) as server:
        command = psutil.Process(far.process.pid)
        family = [command, *command.children()]  # the engine runs in a child
        try:
            error = last_chunk(server, lambda: [each.suspend() for each in family], max_tokens=3000)["error"]
        finally:
            for each in family:
                each.kill()
        assert f"Its node ({far.address}) is frozen" in error["message"]


def test_a_stuck_load_times_out_and_holds_up_no_other(tmp_path):
    models = {"stuck": chatml("Never."), "other": chatml("Here.")}
    with serve(tmp_path, models, env={"LLAMASERVE_STALL_SECONDS": "12"}) as server, ThreadPoolExecutor() as pool:
        stuck = pool.submit(post, server, model="stuck")
        wait_until(server.workers).pop().suspend()
        assert post(server, model="other")["choices"][0]["text"] == "Here."
        log = server.log()
        assert "of its load" in stuck.result()["error"]["message"] and "timed out" not in log


def test_loads_and_token_counts_do_not_end_a_run_of_deaths(tmp_path):
    with serve(tmp_path, {"m": ENDLESS}) as server:
        for _ in range(3):
            assert post(server, "/api/generate", prompt="")["done_reason"] == "load"
            assert post(server, "/tokenize", content="a")["tokens"]
            assert "died" in last_chunk(server, lambda: server.workers().pop().kill())["error"]["message"]
        assert "3 times in a row" in post(server)["error"]["message"]


def test_an_embedding_request_stops_when_its_client_leaves(tmp_path):
    def cpu_seconds():
        return sum(worker.cpu_times()[:2])

    text = "a " * 60
    with serve(tmp_path, {"m": bert_repo().convert(tmp_path)}, env={"LLAMASERVE_MAX_INPUTS": "100000"}) as server:
        post(server, "/v1/embeddings", input="a")
        (worker,), connection = server.workers(), HTTPConnection(server.url.removeprefix("http://"))
        start = cpu_seconds()
        assert len(post(server, "/v1/embeddings", input=[text] * 1000)["data"]) == 1000
        twentieth = cpu_seconds() - start  # of the work that the next request asks for

        start = cpu_seconds()
        connection.request("POST", "/v1/embeddings", json.dumps({"input": [text] * 20_000}))
        wait_until(lambda: cpu_seconds() > start + twentieth)
        connection.close()
        server.wait_for_log("m: cancelled")
        assert len(post(server, "/v1/embeddings", input="a")["data"]) == 1  # jobs run in order, so the first has gone
        assert cpu_seconds() - start < 14 * twentieth
