"""What makes a file an embedder, how it pools and which prefix it gets, from the catalog to the vector."""

import json

import httpx
import numpy as np
import pytest

from tests.release.stored import command
from tests.support.checkpoints import bert_ids, bert_repo, bert_states, llama_repo, llama_states
from tests.support.encoders import rewrite
from tests.support.scripts import chatml
from tests.support.server import serve

BERT, DECODER = bert_repo(), llama_repo()
CLS, SEP, EOS = 2, 3, 259


def with_prompts(folder, **settings):
    repo = bert_repo()
    repo.files["config_sentence_transformers.json"] = settings
    return repo.convert(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    bert, decoder = BERT.convert(folder / "bert"), DECODER.convert(folder / "decoder")
    unpooled = rewrite(bert, metadata={"bert.pooling_type": None})
    prompted = with_prompts(folder / "prompted", prompts={"query": "q ", "sts": "s "}, default_prompt_name="sts")
    chatml("Hi").write(folder / "Finch-Embedding.gguf")
    chatml("Hi").write(folder / "Finch-Embedded.gguf")
    untemplated = rewrite(decoder, metadata={"tokenizer.chat_template": None})
    return {
        "mean": {"path": bert},
        "cls": {"path": bert, "pooling": "cls"},
        "unpooled": {"path": unpooled},
        "repaired": {"path": unpooled, "pooling": "mean"},
        "chat": {"path": decoder},
        "decoder": {"path": decoder, "pooling": "last"},
        "file-named": {"path": untemplated.rename(folder / "Finch-Embedding-0.6B-Q8_0.gguf")},
        "metadata-named": {"path": (folder / "Finch-Embedding.gguf").rename(folder / "blob.gguf")},
        "embedded": {"path": folder / "Finch-Embedded.gguf"},
        "prefixed": {"path": bert, "prefixes": {"query": "Query ", "document": "passage "}},
        "prompted": {"path": prompted},
        "unprompted": {"path": prompted, "prefixes": {"document": ""}},
        "optional": {"path": with_prompts(folder / "optional", prompts={"query": "q ", "passage": "p "})},
        "strict": {"path": bert, "truncate": False},
        "absent-embedder": {"hf": "sentence-transformers/all-MiniLM-L6-v2"},
        "absent-reranker": {"hf": "cross-encoder/ms-marco-MiniLM-L6-v2"},
        "absent-marked": {"hf": "someone/finch", "pooling": "last"},
        "absent-chat": {"hf": "someone/finch"},
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    with serve(tmp_path_factory.mktemp("embedders"), models) as running:
        yield running


def post(server, model, text="cat", path="/v1/embeddings", **fields):
    return httpx.post(server.url + path, json={"model": model, "input": text, **fields}, timeout=120)


def vector(server, model, **fields):
    return post(server, model, **fields).json()["data"][0]["embedding"]


def unit(state):
    return pytest.approx(state / np.linalg.norm(state), abs=0.003)


def states(text):
    return bert_states(BERT, [CLS, *bert_ids(BERT, text), SEP])


@pytest.mark.slow
def test_the_catalogs_pooling_wins_over_the_files(server):
    assert vector(server, "mean") == unit(states("cat").mean(0))
    assert vector(server, "cls") == unit(states("cat")[0])


def test_an_encoder_that_names_no_pooling_is_refused_until_the_catalog_does(server):
    assert "`pooling: cls`" in post(server, "unpooled").json()["error"]["message"]
    assert vector(server, "repaired") == unit(states("cat").mean(0))


@pytest.mark.parametrize("model", ["decoder", "file-named"])
def test_a_decoder_that_names_no_pooling_pools_at_its_end_token(server, model):
    assert vector(server, model, text="bcd") == unit(llama_states(DECODER, [ord(c) - 33 for c in "bcd"] + [EOS])[-1])


def test_a_name_in_the_metadata_marks_an_embedder_that_has_a_chat_template(server):
    assert post(server, "metadata-named", "pond").json()["usage"]["prompt_tokens"] == len("pond") + 1


@pytest.mark.parametrize("model", ["chat", "embedded"])
def test_a_chat_models_refusal_names_the_key(server, model):
    response = post(server, model)
    assert (response.status_code, "`pooling: last`" in response.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("model", "input_type", "text"),
    [
        ("mean", "query", "cat"),
        ("prefixed", None, "passage cat"),
        ("prefixed", "query", "query cat"),
        ("prefixed", "search_query", "query cat"),
        ("prefixed", "passage", "passage cat"),
        ("prompted", None, "s cat"),
        ("prompted", "query", "q cat"),
        ("prompted", "document", "s cat"),
        ("unprompted", None, "cat"),
        ("unprompted", "query", "q cat"),
        ("optional", None, "cat"),
        ("optional", "document", "p cat"),
    ],
)
def test_the_input_type_chooses_the_prefix(server, model, input_type, text):
    expected = unit(states(text).mean(0))
    assert vector(server, model, input_type=input_type) == expected
    assert post(server, model, path="/api/embed", input_type=input_type).json()["embeddings"][0] == expected


def test_a_long_input_is_split_unless_the_catalog_refuses_it(server):
    assert [warning["code"] for warning in post(server, "mean", "a " * 99).json()["warnings"]] == ["input_split"]
    assert post(server, "strict", "a " * 99).json()["error"]["code"] == "context_length_exceeded"


def test_a_model_that_is_not_downloaded_is_listed_as_what_it_is(server):
    listed = {entry["id"]: entry for entry in httpx.get(f"{server.url}/v1/models", timeout=60).json()["data"]}
    kinds = {"absent-embedder": "embedding", "absent-reranker": "rerank", "absent-marked": "embedding"}
    for name, kind in kinds.items():
        assert (listed[name]["kind"], listed[name]["supported_parameters"]) == (kind, [])
        assert httpx.post(f"{server.url}/api/show", json={"model": name}, timeout=60).json()["capabilities"] == [kind]
    assert listed["absent-chat"]["architecture"]["output_modalities"] == ["text"]


def test_show_gives_the_pooling_and_the_prefixes_with_their_sources(tmp_path, models, monkeypatch):
    monkeypatch.setenv("LLAMASERVE_CACHE_DIR", str(tmp_path / "cache"))
    catalog = tmp_path / "models.yaml"
    path = json.dumps(str(models["prompted"]["path"]))
    catalog.write_text(f'models:\n  m:\n    path: {path}\n    prefixes: {{document: "A Passage: "}}\n')
    settings = json.loads(command("show", "m", "--json", "--catalog", catalog))["settings"]
    assert settings["pooling"] == {"value": "mean", "source": "GGUF"}
    assert settings["prefixes.query"] == {"value": "q ", "source": "GGUF"}
    assert settings["prefixes.document"] == {"value": "A Passage: ", "source": f"{catalog}:4"}
