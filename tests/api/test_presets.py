"""Entries over one file, with presets and adapters, on a real server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from llamaserve.registry.convert.lora import convert_adapter
from tests.support.adapters import write_peft_adapter
from tests.support.checkpoints import bert_repo
from tests.support.hub import stand_in_hub
from tests.support.random_models import write_random_model
from tests.support.server import serve

SHARING = "plain", "terse", "pirate"
TEXT = "A question that is long enough for every cache to keep it. " * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("presets")
    base = write_random_model(folder / "base.gguf", "llama")
    convert_adapter(write_peft_adapter(folder / "peft", base), base, folder / "pirate.gguf")
    other = write_random_model(folder / "deep.gguf", "llama", repeats=2)
    convert_adapter(write_peft_adapter(folder / "deep", other), other, folder / "deep-adapter.gguf")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    adapters = {
        "pirate": "pirate.gguf",
        "half": [{"path": "pirate.gguf", "scale": 0.5}],
        "peft": "./peft",
        "pulled": "someone/pirate",
        "misfit": "deep-adapter.gguf",
        "peft-misfit": "./deep",
        "no-adapter": "base.gguf",
        "missing": "gone.gguf",
    }
    models = {"plain": {"path": "base.gguf"}, "terse": {"path": "base.gguf", "system": "Be terse."}}
    models |= {name: {"path": "base.gguf", "adapters": listed} for name, listed in adapters.items()}
    (folder / "bert").mkdir()
    models["cutter"] = {"path": bert_repo().convert(folder / "bert"), "truncate": True}
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(folder / "hf", patch) as hub:
        hub.repos["someone/pirate"] = {file.name: file.read_bytes() for file in (folder / "peft").iterdir()}
        with serve(folder, models, "--disk-cache", "100MB") as server:
            yield server


def post(server, model, text=TEXT, **fields):
    body = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 40}
    return httpx.post(
        f"{server.url}/v1/chat/completions", json=body | {"logprobs": True, "ignore_eos": True} | fields, timeout=120
    )


def tokens(server, model, **fields):
    return [token["id"] for token in post(server, model, **fields).json()["choices"][0]["logprobs"]["content"]]


def test_three_presets_run_at_once_in_one_worker_and_each_gives_its_own_reply(server):
    alone = [tokens(server, name) for name in SHARING]
    with ThreadPoolExecutor(9) as pool:
        together = list(pool.map(lambda name: tokens(server, name), SHARING * 3))
    assert together == alone * 3 and len(set(map(tuple, alone))) == 3
    assert len(server.workers()) == 1


def test_no_cache_crosses_between_sets(server):
    def cached(model):
        return post(server, model, f"New. {TEXT}").json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(model) > len(TEXT) for model in ("plain", "pirate", "half", "pirate", "plain")] == [0, 0, 0, 1, 1]


@pytest.mark.slow
def test_a_peft_folder_or_repo_gives_what_its_gguf_gives(server):
    assert tokens(server, "peft") == tokens(server, "pulled") == tokens(server, "pirate")


def test_lora_scales_the_entry_s_own_adapters(server):
    assert tokens(server, "pirate", lora=[{"id": 0, "scale": 0}]) == tokens(server, "plain")
    assert tokens(server, "pirate", lora=[]) == tokens(server, "plain") != tokens(server, "pirate", lora=None)
    assert (
        tokens(server, "pirate", lora=[{"id": 0, "scale": 0.5}]) == tokens(server, "half") != tokens(server, "pirate")
    )
    assert "ids are 0 to 0" in post(server, "pirate", lora=[{"id": 1, "scale": 1}]).json()["error"]["message"]
    assert "has no `adapters`" in post(server, "plain", lora=[{"id": 0, "scale": 1}]).json()["warnings"][0]["message"]
    assert httpx.get(f"{server.url}/lora-adapters?model=half").json() == [
        {"id": 0, "path": "pirate.gguf", "scale": 0.5}
    ]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("misfit", "another model"),
        ("peft-misfit", "another model"),
        ("no-adapter", "not a LoRA"),
        ("missing", "not exist"),
    ],
)
def test_a_wrong_adapter_gets_a_clear_error_and_costs_the_others_nothing(server, model, cause):
    expected, workers = tokens(server, "pirate"), server.workers()
    assert cause in post(server, model).json()["error"]["message"]
    assert (tokens(server, "pirate"), server.workers()) == (expected, workers)


def test_an_adapter_that_is_trained_on_takes_effect_with_no_reload(server, folder):
    before, workers = tokens(server, "peft"), server.workers()
    write_peft_adapter(folder / "peft", folder / "base.gguf", seed=1)
    assert tokens(server, "peft") != before and server.workers() == workers


def test_truncate_is_for_requests_that_say_nothing(server):
    body = {"model": "cutter", "input": "word " * 2000}
    cut, refused = (
        httpx.post(f"{server.url}/v1/embeddings", json=body | more, timeout=120) for more in ({}, {"truncate": False})
    )
    assert (cut.json()["warnings"][0]["code"], refused.status_code) == ("input_truncated", 400)
