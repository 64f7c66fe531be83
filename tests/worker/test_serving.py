import sys
from pathlib import Path

import httpx
import pytest

from tests.support.scripts import chatml
from tests.support.server import serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("worker"), {"m": chatml("Fine.", pre_tokenizer="tekken")}) as server:
        yield server


@pytest.mark.parametrize("run", ["a", "/\n", " "])
def test_a_long_run_of_one_kind_does_not_overflow_the_tokenizer_s_stack(server, run):
    text = run * (1_000_000 // len(run))
    answer = httpx.post(f"{server.url}/tokenize", json={"model": "m", "content": text}, timeout=120)
    assert len(answer.json()["tokens"]) == len(text)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("own", "given"),
    [("", "glibc.malloc.hugetlb=1"), ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=1:glibc.malloc.hugetlb=0")],
)
def test_a_worker_asks_for_huge_pages_unless_the_user_says_otherwise(tmp_path, own, given):
    with serve(tmp_path, {"m": chatml("Fine.")}, env={"GLIBC_TUNABLES": own}) as server:
        server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        (worker,) = server.workers()
        environment = Path(f"/proc/{worker.pid}/environ").read_bytes()
        # Some glibc releases cut the list at each colon as they read it.
        assert f"GLIBC_TUNABLES={given}:".encode() in environment.replace(b"\0", b":")
