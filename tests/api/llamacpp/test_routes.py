"""llama-server's routes beside /completion."""

import httpx
import pytest

from llamaserve.api.llamacpp import not_offered
from tests.support.checkpoints import bert_repo
from tests.support.hub import stand_in_hub
from tests.support.scripts import chatml
from tests.support.server import serve

SUCCESS = {"success": True}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    models = {"hello": {"path": chatml("Hello", context=512), "parallel": 2}}
    models |= {name: {"hf": "owner/shared"} for name in ("first", "second")}
    for name in ("embedder", "ranker"):
        (folder / name).mkdir()
        models[name] = bert_repo(reranker=name == "ranker").convert(folder / name)
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(folder / "hf", patch) as hub:
        chatml("Pulled").write(folder / "pulled.gguf")
        hub.repos["owner/new"] = hub.repos["owner/shared"] = {"m-Q4_0.gguf": (folder / "pulled.gguf").read_bytes()}
        with serve(folder, models) as server, httpx.Client(base_url=server.url, timeout=120) as client:
            yield client


def states(http):
    return {model["id"]: model["state"] for model in http.get("/models").json()["data"]}


@pytest.mark.parametrize(
    ("path", "field"), [("/embedding", "content"), ("/embedding", "input"), ("/embeddings", "content")]
)
@pytest.mark.parametrize("texts", ["a", ["a", "b c"]])
def test_embeddings_come_as_a_list_of_rows(http, path, field, texts):
    data = http.post("/v1/embeddings", json={"model": "embedder", "input": texts}).json()["data"]
    rows = http.post(path, json={"model": "embedder", field: texts, "embd_normalize": 2}).json()
    assert rows == [{"index": each["index"], "embedding": [pytest.approx(each["embedding"])]} for each in data]


def test_another_norm_is_refused(http):
    response = http.post("/embedding", json={"model": "embedder", "content": "a", "embd_normalize": -1})
    assert response.status_code == 400 and "Euclidean length 1" in response.json()["error"]["message"]


def test_openais_clients_keep_their_form_without_v1(http):
    assert http.post("/embeddings", json={"model": "embedder", "input": "a"}).json()["object"] == "list"
    for fields in ({}, {"max_tokens": 5}, {"model": "hello", "n_predict": 5}):
        assert http.post("/completions", json={"prompt": "Hi", **fields}).json()["choices"][0]["text"] == "Hello"


def test_completions_with_n_predict_and_no_model_are_llama_servers(http):
    assert http.post("/completions", json={"prompt": "Hi", "n_predict": 5}).json()["content"] == "Hello"


@pytest.mark.parametrize("path", ["/rerank", "/reranking", "/v1/reranking"])
def test_each_name_of_rerank(http, path):
    body = {"model": "ranker", "query": "a", "documents": ["b", "c"]}
    assert http.post(path, json=body).json()["results"] == http.post("/v1/rerank", json=body).json()["results"]


def test_load_slots_and_unload(http):
    assert http.post("/models/load", json={"model": "hello"}).json() == SUCCESS
    assert states(http)["hello"] == "loaded"
    idle = [{"id": id, "n_ctx": 512, "is_processing": False} for id in range(2)]
    assert http.get("/slots?fail_on_no_slot=1").json() == idle
    assert http.post("/models/unload", json={"model": "hello"}).json() == SUCCESS
    assert states(http)["hello"] == "on_disk"


@pytest.mark.slow
def test_download_and_delete(http):
    name = {"model": "owner/new:Q4_0"}
    assert http.post("/models", json=name).json() == SUCCESS
    assert http.delete("/models", params=name | {"sidecar": "mmproj"}).status_code == 400
    assert http.post("/completion", json=name | {"prompt": "Hi"}).json()["content"] == "Pulled"
    assert http.delete("/models", params=name).json() == SUCCESS
    assert name["model"] not in states(http)


def test_files_that_another_entry_uses_are_deleted_only_by_force(http):
    assert http.post("/models", json={"model": "first"}).json() == SUCCESS
    assert "second" in http.delete("/models?model=first").json()["error"]["message"]
    assert http.delete("/models?model=first&force=true").json() == SUCCESS
    assert states(http)["second"] == "not_downloaded"


@pytest.mark.parametrize("route", not_offered.ROUTES, ids=lambda route: f"{route.method} {route.path}")
def test_the_others_are_refused_whatever_their_body(http, route):
    response = http.request(route.method, route.path.format(id_slot=0), content=b"[not an object]")
    assert response.status_code == 400 and "JSON" not in response.json()["error"]["message"]
