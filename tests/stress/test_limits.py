"""Requests and replies that are large or many, against a front with little memory and few files."""

import gzip
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from benchmarks.servers import peak_bytes
from tests.support.scripts import chatml
from tests.support.server import serve, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and its count of peak memory"),
]

MIB = 2**20


@pytest.fixture
def server(tmp_path):
    models = {"m": chatml(" tick", " tock", loop_from=0, context=32768), "wordy": chatml("x" * 200)}
    with serve(tmp_path, models, env={"LLAMASERVE_MAX_REPLY": "8MiB"}) as server:
        server.post = lambda path, **body: httpx.post(server.url + path, json=body, timeout=120)
        server.front = psutil.Process(server.process.pid)
        server.post("/v1/completions", prompt="Go", max_tokens=1)
        yield server


def test_a_reply_takes_memory_in_proportion_and_past_its_limit_is_refused(server):
    before, text = peak_bytes(server.front), "abcdefgh" * 40_000
    tokens = server.post("/tokenize", content=text, with_pieces=True).json()["tokens"]
    assert "".join(token["piece"] for token in tokens) == text
    many = {"prompt": "Go", "n": 16, "logprobs": 20, "loop_guard": False}
    assert len(server.post("/v1/completions", **many, max_tokens=100).json()["choices"]) == 16
    (long,) = server.post("/v1/completions", model="wordy", prompt="Go", logprobs=0).json()["choices"][0]["logprobs"][
        "tokens"
    ]
    for refusal in (
        server.post("/tokenize", content=text * 4, with_pieces=True),
        server.post("/v1/completions", **many, max_tokens=1000),
        server.post("/completion", prompt="Go", n=64, n_predict=1, stop=["y" * 200_000]),
        server.post("/detokenize", model="wordy", tokens=[260] * (9 * MIB // len(long))),
    ):
        assert refusal.status_code == 400 and "max_reply" in refusal.text
    assert peak_bytes(server.front) - before < 100 * MIB


@pytest.mark.parametrize("is_packed", [False, True])
def test_fifty_large_bodies_share_one_budget(server, is_packed):
    body = json.dumps({"messages": [{"role": "user", "content": "x" * 8 * MIB}]}).encode()
    options = (
        {"content": gzip.compress(body), "headers": {"content-encoding": "gzip"}} if is_packed else {"content": body}
    )
    before = peak_bytes(server.front)
    with ThreadPoolExecutor(50) as pool:
        replies = list(
            pool.map(lambda _: httpx.post(f"{server.url}/v1/chat/completions", **options, timeout=120), range(50))
        )
    assert {reply.json()["error"]["code"] for reply in replies} <= {"context_length_exceeded", "queue_full"}
    assert peak_bytes(server.front) - before < 400 * MIB


def test_the_limit_of_open_files_is_raised_and_past_it_comes_a_clear_503(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            server = stack.enter_context(serve(tmp_path, {"m": chatml("Hi.")}))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        front, address = psutil.Process(server.process.pid), server.url.removeprefix("http://")
        assert front.rlimit(resource.RLIMIT_NOFILE)[0] >= min(limits[1], 10240)
        (connection := HTTPConnection(address)).request("GET", "/health")
        connection.getresponse().read()
        front.rlimit(resource.RLIMIT_NOFILE, (64, 64))
        with ExitStack() as crowd:
            for _ in range(80):
                crowd.enter_context(socket.create_connection(tuple(address.split(":"))))
            server.wait_for_log("limit of open files")
            connection.request("POST", "/v1/completions", '{"prompt": "Go"}')
            refusal = connection.getresponse()
            assert (refusal.status, json.load(refusal)["error"]["code"]) == (503, "too_many_open_files")
        wait_until(lambda: front.num_fds() < 30)
        assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "Go"}, timeout=120).status_code == 200
        assert "Traceback" not in server.log()
