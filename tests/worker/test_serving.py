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
