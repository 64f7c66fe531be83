import pytest

from llamaserve.registry.catalog.shipped import SHIPPED_PATH
from llamaserve.registry.catalog.source import resolve
from llamaserve.registry.downloads.store import ModelStore

QWEN = "unsloth/Qwen3.5-4B-GGUF"


@pytest.fixture
def find(tmp_path):
    def find(model, catalog="models: {}"):
        (tmp_path / "own.yaml").write_text(catalog, encoding="utf-8")
        return resolve(model, tmp_path / "own.yaml", ModelStore(tmp_path / "cache"))

    return find


@pytest.mark.parametrize(
    ("name", "thinking", "sampling"),
    [
        ("smollm2-360m", None, (0.2, 0.9, 40, 0, 0)),
        ("qwen3.5-4b", "on", (1, 0.95, 20, 0, 1.5)),
        ("gemma-4-e2b", "on", (1, 0.95, 64, 0, 0)),
        ("llama-3.2-1b", None, (0.6, 0.9, 0, 0, 0)),
        ("llama-3.2-3b", None, (0.6, 0.9, 0, 0, 0)),
        ("gpt-oss-20b", None, (1, 1, 0, 0, 0)),
        ("qwen3-coder-30b", None, (0.7, 0.8, 20, 0, 0)),
    ],
)
def test_a_shipped_model_has_its_makers_settings_in_any_catalog(find, name, thinking, sampling):
    for spec in (find(name), find(name, SHIPPED_PATH.read_text(encoding="utf-8"))):
        own = spec.sampling
        assert spec.thinking == thinking
        assert (own.temperature, own.top_p, own.top_k, own.min_p, own.presence_penalty) == sampling


def test_they_follow_the_repo_and_give_way_to_what_the_user_wrote(find):
    assert find(f"{QWEN}:Q8_0").thinking == "on"
    spec = find("q", f"defaults: {{sampling: {{top_k: 5}}}}\nmodels: {{q: {{hf: {QWEN}, thinking: off}}}}")
    assert (spec.thinking, spec.sampling.top_k, spec.sampling.presence_penalty) == ("off", 5, 1.5)
    assert spec.origins["sampling.top_k"].endswith("own.yaml:1")
    assert spec.origins["sampling.presence_penalty"].startswith(str(SHIPPED_PATH))
    assert find("q", f"models: {{q: {{hf: {QWEN}, template_vars: {{enable_thinking: false}}}}}}").thinking is None


def test_the_recommended_qwen_has_its_head_and_an_upgrade_downloads_nothing(find, tmp_path):
    shipped, former = SHIPPED_PATH.read_text(encoding="utf-8"), f"{QWEN}:Q4_K_M"
    store = ModelStore(tmp_path / "cache")
    assert resolve("qwen3.5-4b", SHIPPED_PATH, store).hf == "unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M"

    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    with store.pulled_list.edit() as contents:
        contents.add_files(former)
        contents.set_weights(former, tmp_path / "m.gguf", is_checked=True)
    for spec in (resolve("qwen3.5-4b", SHIPPED_PATH, store), find("qwen3.5-4b"), find(former)):
        assert (spec.name, spec.hf, spec.thinking) == ("qwen3.5-4b", former, "on")
    assert "MTP" in find("qwen3.5-4b", shipped).hf  # the user's own file says so


def test_the_long_embedder_has_its_prefix_for_queries_in_any_catalog(find):
    prefixes = find("qwen3-embedding-0.6b").prefixes
    assert prefixes.query.endswith("query\nQuery:") and prefixes.document is None
