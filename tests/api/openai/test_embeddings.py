"""Embeddings and rerank, in each dialect."""

import math

import httpx
import numpy as np
import ollama
import openai
import pytest

from scripts.published_models import real_model
from tests.support.frames import ignored_fields
from tests.support.server import serve

pytestmark = pytest.mark.real_model
DOCUMENTS = ["Bread needs flour.", {"text": "Paris is the capital of France."}, "France exports wine."]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "embedder": real_model("sentence-transformers/all-MiniLM-L6-v2"),
        "ranker": real_model("cross-encoder/ms-marco-MiniLM-L6-v2"),
    }
    with serve(tmp_path_factory.mktemp("encoders"), models) as server:
        yield server


def vectors(server, given, **fields):
    return [row.embedding for row in server.openai.embeddings.create(model="embedder", input=given, **fields).data]


def test_every_form_of_input_and_output_gives_the_same_vector(server):
    [vector] = vectors(server, "A cat", encoding_format="float")
    tokens = httpx.post(f"{server.url}/tokenize", json={"content": "[CLS] A cat [SEP]"}).json()["tokens"]
    client = ollama.Client(server.url)
    assert math.hypot(*vector) == pytest.approx(1)
    for same in (
        vectors(server, "A cat")[0],  # the client asks for base64
        vectors(server, ["A dog", "A cat"])[1],
        vectors(server, tokens)[0],
        vectors(server, [tokens, tokens])[1],
        client.embed("embedder:latest", "A cat").embeddings[0],
        client.embeddings("embedder", "A cat").embedding,
    ):
        assert same == pytest.approx(vector, abs=1e-3)


def test_dimensions(server):
    [vector] = vectors(server, "A cat", dimensions=16)
    assert (len(vector), math.hypot(*vector)) == (16, pytest.approx(1))


def test_a_long_input_is_embedded_whole_at_each_clients_defaults(server):
    text = "The cat sleeps on the mat. " * 74 + "Stocks fell as rates rose. " * 74
    [whole], [stocks] = vectors(server, text), vectors(server, "Stocks fell as rates rose.")
    [cut] = vectors(server, text, extra_body={"truncate": True})
    assert np.dot(whole, stocks) > np.dot(cut, stocks) + 0.15
    assert ollama.Client(server.url).embed("embedder", text).embeddings[0] == pytest.approx(whole, abs=1e-3)
    with pytest.raises(ollama.ResponseError, match="512"):
        ollama.Client(server.url).embed("embedder", text, truncate=False)


def test_openais_token_ids_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        vectors(server, [[15339, 1917]])  # "hello world"


def test_rerank(server):
    body = {"model": "ranker", "query": "What is the capital of France?", "documents": DOCUMENTS, "top_n": 2}
    reply = httpx.post(
        f"{server.url}/v1/rerank", json=body | {"return_documents": True, "rank_fields": ["a"]}, timeout=120
    ).json()
    best, second = reply["results"]
    assert (best["index"], best["document"], second["index"]) == (1, DOCUMENTS[1], 2)
    assert 1 > best["relevance_score"] > 0.9 > second["relevance_score"] > 0
    assert ignored_fields(reply) == {"rank_fields"}
    server.wait_for_log("ranker: a batch of 3.*`rank_fields` was not applied")


def test_an_unapplied_option_is_in_the_reply_the_log_and_the_metrics(server):
    body = {"input": "A cat", "options": {"num_gpu": 1}}
    reply = httpx.post(f"{server.url}/api/embed", json=body, timeout=120).json()
    assert ignored_fields(reply) == {"options.num_gpu"}
    server.wait_for_log("embedder: a batch of 1.*`options.num_gpu` was not applied")
    assert 'warnings_total{code="ignored_field",model="embedder"} 1' in httpx.get(f"{server.url}/metrics").text


@pytest.mark.parametrize(("special", "pieces"), [(True, ["[CLS]", "cat", "[SEP]"]), (False, ["cat"])])
def test_add_special_puts_a_text_between_cls_and_sep(server, special, pieces):
    body = {"content": "cat", "add_special": special, "with_pieces": True}
    tokens = httpx.post(f"{server.url}/tokenize", json=body, timeout=120).json()["tokens"]
    assert [token["piece"].strip() for token in tokens] == pieces


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"model": "ranker", "input": "a"}, "is a rerank model"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "is an embedding model"),
        ("/v1/completions", {"prompt": "a"}, "is an embedding model"),
        ("/v1/embeddings", {"input": []}, "`input`"),
        ("/v1/embeddings", {"input": True}, "`input`"),
        ("/v1/embeddings", {"input": [10**6]}, "token"),
        ("/v1/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("/v1/rerank", {"query": "a", "documents": [1]}, "`documents[0]`"),
    ],
)
def test_refusals(server, path, body, words):
    response = httpx.post(server.url + path, json=body, timeout=120)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]
