"""Our picks on described machines, and searches with the Hub's real client against a stand-in."""

import json
import socket

import pytest

from llamaserve.core.errors import InvalidRequest
from llamaserve.core.model.memory_profile import Device
from llamaserve.registry.catalog.shipped import SHIPPED_PATH, shipped_catalog
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.preview.picks import PURPOSES
from llamaserve.registry.preview.previewer import Machine
from llamaserve.registry.preview.remote import shipped_figures
from llamaserve.registry.preview.search import look_up, search
from llamaserve.registry.preview.speed import Throughput
from tests.support.hub import LargeFile, gguf_start, stand_in_hub

pytestmark = pytest.mark.slow

GIB = 2**30
LLAMA_8B = gguf_start(
    "llama",
    {"block_count": 32, "context_length": 131072, "embedding_length": 4096, "feed_forward_length": 14336}
    | {"attention.head_count": 32, "attention.head_count_kv": 8, "vocab_size": 128256},
)
SIZES = {"Q2_K": 3.18e9, "Q3_K_M": 4.02e9, "Q4_K_M": 4.92e9, "Q6_K": 6.6e9, "Q8_0": 8.54e9, "F16": 16.07e9}
QUANTS = {f"m-{quant}.gguf": LargeFile(LLAMA_8B, int(size)) for quant, size in SIZES.items()}


def machine(ram, vram=0, bandwidth=50e9):
    devices = [Device("GPU", "imagined", int(vram * GIB), int(vram * GIB))] if vram else []
    return Machine(devices, int(ram * GIB), Throughput(bandwidth, 10 * bandwidth))


@pytest.fixture
def find(tmp_path):
    def find(words="", on=None, catalog="models: {}"):
        (tmp_path / "own.yaml").write_text(catalog, encoding="utf-8")
        return search(words, CatalogSource(tmp_path / "own.yaml", ModelStore(tmp_path / "cache")), on or machine(16))

    return find


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        yield hub
        assert hub.downloads == []


def names(result):
    return [match.preview.spec.name for match in result.matches]


def test_every_shipped_model_has_figures_and_a_description():
    for spec in shipped_catalog().models.values():
        assert spec.description and machine(64).preview(spec, shipped_figures()[spec.hf.lower()]).speed
    assert all(purpose.candidates.keys() <= shipped_catalog().models.keys() for purpose in PURPOSES.values())


@pytest.mark.parametrize(
    ("on", "expected"),
    [
        (machine(10), "qwen3.5-4b qwen3.5-4b qwen3.5-4b qwen3-embedding-0.6b"),  # a 16 GB laptop
        (machine(11, vram=6), "qwen3.5-4b gpt-oss-20b qwen3.5-4b qwen3-embedding-0.6b"),
        (machine(26, vram=6), "qwen3.5-4b qwen3-coder-30b qwen3.5-4b qwen3-embedding-0.6b"),
        (machine(26, vram=24), "gpt-oss-20b qwen3-coder-30b qwen3.5-4b qwen3-embedding-0.6b"),
        (machine(2, bandwidth=12e9), "llama-3.2-1b qwen3.5-4b smolvlm-256m all-minilm"),
    ],
)
def test_the_picks_suit_the_machine(find, hub, on, expected):
    picks = find(on=on).picks
    assert list(picks) == ["chat", "coding", "pictures", "search"]
    assert " ".join(preview.spec.name for preview in picks.values()) == expected
    assert hub.searches == []


def test_a_purpose_that_nothing_fits_says_so(find):
    assert find(on=machine(2)).picks["coding"].plan.paged


def test_a_copy_of_an_older_catalog_gets_picks_sizes_and_descriptions(find):
    older = "models:\n  qwen3.5-4b: {hf: 'unsloth/Qwen3.5-4B-GGUF:Q4_K_M', context: 16k}\n  gpt-oss-20b: {path: x.gguf}"
    picks = find(on=machine(26, vram=24), catalog=older).picks
    qwen = picks["pictures"]
    assert (qwen.model.hf, qwen.plan.options.context) == ("unsloth/Qwen3.5-4B-GGUF:Q4_K_M", 16384)
    assert qwen.spec.description and qwen.download_bytes > 3 * GIB
    assert picks["coding"].spec.name == "qwen3-coder-30b"
    assert picks["chat"].spec.name == "ggml-org/gpt-oss-20b-GGUF"  # its name means another model here
    assert find(catalog=SHIPPED_PATH.read_text(encoding="utf-8")).picks.keys() == picks.keys()


def test_each_machine_gets_the_best_quant_that_fits(find, hub):
    hub.repos["o/llama"] = QUANTS | {"m-Q4_0_4_4.gguf": LargeFile(LLAMA_8B, int(SIZES["Q3_K_M"]) + 1)}
    with_card = [(16, 24, "Q8_0"), (16, 12, "Q6_K"), (16, 6, "Q4_K_M")]
    for ram, vram, quant in [*with_card, (32, 0, "Q4_K_M"), (4.6, 0, "Q3_K_M"), (2, 0, "Q2_K")]:
        (match,) = find("llama", machine(ram, vram)).matches
        assert (match.preview.spec.name, match.preview.download_bytes) == (f"o/llama:{quant}", SIZES[quant])
    assert match.preview.plan.paged and not match.preview.model.is_rough


def test_pages_are_followed_past_what_is_no_language_model_and_no_further(find, hub):
    others = {
        "o/x-eyes": {"mmproj-F16.gguf": LargeFile(LLAMA_8B, GIB)},
        "o/x-painter": QUANTS,
        "o/x-adapter": {"a-F16.gguf": LargeFile(gguf_start("llama", {}), 2**20)},
    }
    hub.repos = others | {f"o/x-{number}": QUANTS for number in range(30)}
    hub.facts = {repo: {"downloads": 1000 - place} for place, repo in enumerate(hub.repos)}
    hub.facts["o/x-painter"]["pipeline_tag"] = "text-to-image"
    result = find("x")
    assert names(result) == [f"o/x-{number}:Q4_K_M" for number in range(9)]
    assert result.has_more and not result.problem and result.matches[0].downloads == 997
    assert len(hub.searches) == 5
    assert (hub.searches[0]["filter"], hub.searches[0]["sort"]) == (["gguf"], ["downloads"])


def test_a_match_is_named_so_that_a_pull_gets_that_file_and_all_its_parts_count(find, hub):
    part = LargeFile(LLAMA_8B, 2 * GIB)
    hub.repos = {
        "o/a-split": {f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf": part for n in (1, 2)} | {"mmproj-F16.gguf": b"eyes"},
        "o/a-plain": {"my model.gguf": part},
        "o/a-cut": {"m-Q4_K_M-00001-of-00002.gguf": part},
        "o/a-escape": {"m\x1b[2J.gguf": part},
    }
    result = find("a-")
    assert names(result) == ["o/a-split:Q4_K_M", "o/a-plain:my%20model.gguf"]
    assert result.matches[0].preview.download_bytes == 4 * GIB + len(b"eyes")


def test_a_repo_whose_file_is_refused_is_not_passed_over_in_silence(find, hub):
    hub.repos, hub.refused = {"o/m": QUANTS}, {"o/m"}
    assert "answered 403 for o/m" in find("m").problem


def test_nothing_matches(find, hub):
    result = find("nothing")
    assert (result.matches, result.picks, result.problem, result.has_more) == ([], {}, None, False)


def test_a_gated_repo_has_its_size_a_rough_fit_and_the_way_in(find, hub):
    hub.repos, hub.gated = {"o/gated": QUANTS, "o/gateless": QUANTS}, {"o/gated"}
    hub.facts["o/gated"] = {"gguf": {"total": 8030261248, "context_length": 131072}}
    gated, known = (match.preview for match in find("gate", machine(16, 6)).matches)
    assert gated.model.is_rough and "Accept its terms" in gated.model.gate and not known.model.gate
    assert gated.download_bytes == known.download_bytes
    assert gated.plan.device_bytes == pytest.approx(known.plan.device_bytes, rel=0.1)


def test_a_rate_limit_is_told_at_once_and_keeps_what_came_before_it(find, hub):
    hub.repos = {"o/m": QUANTS}
    hub.allowance = 0
    refused = find("m")
    assert "rate limit" in refused.problem and "in 4 min" in refused.problem and refused.picks
    assert hub.allowance == -1  # it did not ask again

    hub.repos["o/m2"] = QUANTS
    hub.allowance = 4  # the list, and all but one of two requests for each repo
    cut = find("m")
    assert len(cut.matches) == 1 and "rate limit" in cut.problem and not cut.picks


@pytest.mark.parametrize(
    ("outage", "cause"), [("closed", "can't be reached"), ("down", "503"), ("off", "HF_HUB_OFFLINE")]
)
def test_without_the_hub_it_says_so_and_gives_the_picks(find, hub, monkeypatch, outage, cause):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub.is_down = outage == "down"
        if outage == "closed":
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        if outage == "off":
            monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        result = find("qwen")
    assert cause in result.problem and len(result.picks) == 4


@pytest.mark.parametrize(
    ("typed", "words"),
    [(" qwen \n coder ", "qwen coder"), ("llama3.2:3b", "llama 3.2 3b"), ("https://hf.co/o/m/tree/main", "o/m")],
)
def test_names_and_addresses_become_words(find, hub, typed, words):
    find(typed)
    assert hub.searches[0]["search"] == [words]


@pytest.mark.parametrize("typed", ["a" * 201, "a\x1b"])
def test_words_that_name_nothing_are_refused(find, hub, typed):
    with pytest.raises(InvalidRequest, match="at most 200 printable"):
        find(typed)


def test_safetensors_are_described_by_their_config_or_lead_to_a_search(hub):
    smollm2 = {"architectures": ["LlamaForCausalLM"], "vocab_size": 49152, "hidden_size": 960, "num_hidden_layers": 32}
    smollm2 |= {"intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
    smollm2 |= {"max_position_embeddings": 8192, "tie_word_embeddings": True}
    configs = {"o/small": smollm2, "Qwen/Qwen3-8B-AWQ": {"architectures": ["Qwen3ForCausalLM"]}}
    for repo, config in configs.items():
        hub.repos[repo] = {"config.json": json.dumps(config).encode(), "model.safetensors": LargeFile(b"", GIB)}
    small, qwen, absent = look_up([*configs, "o/absent"]).values()
    converted = shipped_figures()["huggingfacetb/smollm2-360m-instruct:q8_0"]
    assert small.weights == pytest.approx(converted.weights, rel=0.01) and small.safetensors > GIB
    assert small.shape.kv_values(0) == converted.shape.kv_values(0)
    assert "can't be converted" in qwen.message and "`llamaserve search qwen 3 8b`" in qwen.message
    assert "no repo o/absent" in absent.message
