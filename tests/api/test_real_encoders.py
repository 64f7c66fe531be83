"""Embeddings and rerank from end to end. The expected numbers are those of Transformers on the same repos."""

import math

import httpx
import numpy as np
import openai
import pytest

from scripts.published_models import real_model
from tests.support.server import serve

pytestmark = pytest.mark.real_model

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Practice every day, and build small Python projects of your own.",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "embedder": real_model("sentence-transformers/all-MiniLM-L6-v2"),
        "reranker": real_model("cross-encoder/ms-marco-MiniLM-L6-v2"),
        "multilingual": real_model("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    }
    with serve(tmp_path_factory.mktemp("encoders"), models) as running:
        yield running


def embed(server, texts, **options):
    return server.openai.embeddings.create(model="embedder", input=texts, **options)


def rerank(server, model="reranker", documents=DOCUMENTS, **fields):
    body = {"model": model, "query": QUERY, "documents": documents, **fields}
    return httpx.post(f"{server.url}/v1/rerank", json=body, timeout=120)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_original_models(server, options):
    vectors = np.array([item.embedding for item in embed(server, [QUERY, *DOCUMENTS], **options).data])
    assert vectors.shape == (4, 384)
    assert vectors[0, :4] == pytest.approx([0.1167, -0.0137, -0.0104, 0.059], abs=0.001)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert list(np.argsort(vectors[1:] @ vectors[0])) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("Über den Wolken muß die Freiheit grenzenlos sein.", [0.0266, 0.0386, -0.0802]),
        ("القاهرة هي عاصمة مصر وأكبر مدنها.", [0.0275, 0.0309, 0.0301]),
        ("भारत एक विशाल और विविध देश है।", [0.0174, -0.0517, 0.0114]),
        ("東京は日本の首都です。ｶﾀｶﾅとＡＢＣ１２３。", [0.0693, -0.0836, 0.0293]),
        ("서울은 대한민국의 수도입니다.", [-0.0505, 0.0515, 0.0488]),
    ],
    ids=["Latin", "Arabic", "Devanagari", "Japanese", "Hangul"],
)
def test_multilingual_embeddings_are_the_original_models(server, text, start):
    (item,) = server.openai.embeddings.create(model="multilingual", input=text).data
    assert item.embedding[:3] == pytest.approx(start, abs=0.001)


def test_token_ids_give_the_vector_of_their_text(server):
    text, ids = embed(server, "hello world", dimensions=32), embed(server, [101, 7592, 2088, 102], dimensions=32)
    assert len(text.data[0].embedding) == 32
    assert ids.data[0].embedding == text.data[0].embedding
    assert text.usage.prompt_tokens == 4


def test_too_long_an_input_is_refused_or_cut_as_truncate_says(server):
    texts = ["short", "word " * 600]
    with pytest.raises(openai.BadRequestError, match=r"512 tokens, and input\[1\] has 602"):
        embed(server, texts, extra_body={"truncate": False})
    reply = embed(server, texts, extra_body={"truncate": True})
    assert reply.usage.prompt_tokens == 3 + 512
    assert [warning["code"] for warning in reply.warnings] == ["input_truncated"]


def test_rerank_scores_are_the_original_models(server):
    results = rerank(server).json()["results"]
    assert [result["index"] for result in results] == [1, 0, 2]
    logits = [math.log(result["relevance_score"] / (1 - result["relevance_score"])) for result in results]
    assert logits == pytest.approx([8.607, -4.320, -11.217], abs=0.02)


def test_rerank_finds_an_answer_at_the_end_of_a_long_document(server):
    filler = "Practice every day, and build small Python projects of your own. " * 80
    best, other = rerank(server, documents=[filler, filler + DOCUMENTS[1]]).json()["results"]
    assert best["index"] == 1
    assert best["relevance_score"] > 5 * other["relevance_score"]


def test_each_model_refuses_the_others_route(server):
    assert rerank(server, model="embedder").status_code == 400
    with pytest.raises(openai.BadRequestError, match="rerank"):
        server.openai.embeddings.create(model="reranker", input="hello")


def test_texts_get_a_reply_in_the_form_of_tei(server):
    results = rerank(server).json()["results"]
    listed = rerank(server, documents=None, texts=DOCUMENTS, return_text=True).json()
    assert [(row["index"], row["text"]) for row in listed] == [(r["index"], DOCUMENTS[r["index"]]) for r in results]
    assert [row["score"] for row in listed] == pytest.approx([result["relevance_score"] for result in results])
