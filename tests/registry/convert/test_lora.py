import gguf
import numpy as np
import pytest

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.model.spec import Adapter, ModelSpec
from llamaserve.registry.convert.lora import convert_adapter
from llamaserve.registry.downloads.store import ModelStore
from tests.support.adapters import write_factors, write_peft_adapter
from tests.support.checkpoints import llama_repo, llama_states
from tests.support.logits import TOKENS, last_logits
from tests.support.random_models import write_random_model, write_random_tensors

Q, K = "model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.k_proj"
EMBEDDINGS = "model.embed_tokens"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return llama_repo().convert(tmp_path_factory.mktemp("base"))


def factors_for(repo, ranks):
    rng = np.random.default_rng(1)

    def pair(module, rank):
        rows, columns = repo.weights[f"{module}.weight"].shape[:: -1 if module == EMBEDDINGS else 1]
        return rng.normal(size=(rank, columns)) / 6, rng.normal(size=(rows, rank)) / 6

    return {module: pair(module, rank) for module, rank in ranks.items()}


def converted(folder, base):
    target = folder.parent / "adapter.gguf"
    convert_adapter(folder, base, target)
    return target


def assert_equals_merged(tmp_path, repo, ranks, scales, **config):
    base, factors = repo.convert(tmp_path), factors_for(repo, ranks)
    adapter = converted(write_factors(tmp_path / "peft", factors, **config), base)
    for module, (a, b) in factors.items():
        repo.weights[f"{module}.weight"] += scales[module] * ((b @ a).T if module == EMBEDDINGS else b @ a)
    merged = repo.weights["lm_head.weight"] @ llama_states(repo, TOKENS)[-1]
    assert last_logits(base, adapter) == pytest.approx(merged, abs=0.02)
    assert last_logits(base) != pytest.approx(merged, abs=0.2)


@pytest.mark.parametrize("shape", [{}, {"head_dim": 32}])
def test_the_engine_computes_what_the_merged_model_would(tmp_path, shape):
    repo = llama_repo(**shape)
    modules = [name.removesuffix(".weight") for name, values in repo.weights.items() if values.ndim == 2]
    assert_equals_merged(tmp_path, repo, dict.fromkeys(modules, 4), dict.fromkeys(modules, 0.5), r=4, lora_alpha=2)


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({}, {Q: 2, K: 0.5}),
        ({"use_rslora": True}, {Q: 4, K: 2}),
        ({"alpha_pattern": {"k_proj": 32, "proj": 1}}, {Q: 2, K: 2}),
        ({"alpha_pattern": {r"^model\.layers\.0\..*": 12}}, {Q: 3, K: 0.5}),
    ],
)
def test_each_module_has_its_own_rank_and_alpha(tmp_path, config, scales):
    config = {"r": 4, "lora_alpha": 8, "rank_pattern": {"k_proj": 16}} | config
    assert_equals_merged(tmp_path, llama_repo(), {Q: 4, K: 16}, scales, **config)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_random_adapter_changes_a_random_model(tmp_path, architecture):
    base = write_random_model(tmp_path / "model.gguf", architecture)
    adapter = converted(write_peft_adapter(tmp_path / "peft", base), base)
    assert last_logits(base, adapter) != pytest.approx(last_logits(base), abs=0.3)


def test_linear_attention_takes_value_heads_in_turns_and_other_rows_stay(tmp_path):
    out = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen35")
    out.add_ssm_group_count(2)
    out.add_ssm_time_step_rank(4)
    out.add_ssm_inner_size(8)
    shapes = {"attn_qkv": (12, 8), "ssm_beta": (4, 8), "ssm_out": (8, 8), "attn_q": (8, 8)}
    base = write_random_tensors(out, tmp_path / "model.gguf", {f"blk.0.{k}.weight": v for k, v in shapes.items()})
    modules = "linear_attn.in_proj_qkv", "linear_attn.in_proj_b", "linear_attn.out_proj", "self_attn.q_proj"
    factors = {
        f"model.language_model.layers.0.{module}": (np.arange(columns)[None], np.arange(rows)[:, None])
        for module, (rows, columns) in zip(modules, shapes.values(), strict=True)
    }
    adapter = converted(write_factors(tmp_path / "peft", factors, lora_alpha=1), base)
    stored = {each.name.removeprefix("blk.0."): each.data.ravel().tolist() for each in gguf.GGUFReader(adapter).tensors}
    assert stored["attn_qkv.weight.lora_b"] == [0, 1, 2, 3, 4, 5, 8, 9, 6, 7, 10, 11]
    assert stored["ssm_beta.weight.lora_b"] == [0, 2, 1, 3]
    assert stored["ssm_out.weight.lora_a"] == [0, 1, 4, 5, 2, 3, 6, 7]
    assert stored["attn_q.weight.lora_b"] == list(range(8))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "trained on changed weights"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"whole": {"base_model.model.lm_head.weight": np.ones((288, 64), np.float32)}}, "modules_to_save"),
        ({"lora_alpha": "much"}, "damaged .lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "bad pattern"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(tmp_path, base, config, cause):
    folder = write_factors(tmp_path / "peft", factors_for(llama_repo(), {Q: 4}), **config)
    with pytest.raises(ModelUnavailable, match=cause):
        converted(folder, base)
    assert not (tmp_path / "adapter.gguf").exists()


@pytest.mark.parametrize(
    ("module", "columns", "cause"), [(Q, 32, r"is \(64, 64\)"), (Q.replace("0", "7"), 64, "does not exist")]
)
def test_an_adapter_for_another_model_names_that_model(tmp_path, base, module, columns, cause):
    factors = {module: (np.ones((4, columns)), np.ones((64, 4)))}
    folder = write_factors(tmp_path / "peft", factors, base_model_name_or_path="owner/other")
    with pytest.raises(ModelUnavailable, match=f"is for another model.*{cause}.*owner/other"):
        converted(folder, base)


def test_a_change_to_tied_embeddings_is_refused(tmp_path):
    repo = llama_repo(tie_word_embeddings=True)
    with pytest.raises(ModelUnavailable, match="one table for input and output"):
        converted(write_factors(tmp_path / "peft", factors_for(repo, {EMBEDDINGS: 4})), repo.convert(tmp_path))


def test_a_vision_encoder_may_be_named_only_if_it_was_not_trained(tmp_path, base):
    def adapter(b):
        vision = {"model.vision_tower.encoder.layers.0.self_attn.q_proj": (np.ones((4, 8)), b)}
        return write_factors(tmp_path / "peft", factors_for(llama_repo(), {Q: 4}) | vision)

    with pytest.raises(ModelUnavailable, match="vision_tower"):
        converted(adapter(np.ones((8, 4))), base)
    assert len(gguf.GGUFReader(converted(adapter(np.zeros((8, 4))), base)).tensors) == 2


def test_missing_pickled_and_damaged_files_are_named(tmp_path, base):
    weights = write_peft_adapter(folder := tmp_path / "peft", base) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(BadModelFile, match=r"adapter_model\.safetensors is damaged"):
        converted(folder, base)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(ModelUnavailable, match=r"pickle.*safe_serialization"):
        converted(folder, base)
    with pytest.raises(ModelUnavailable, match=r"adapter_config\.json can't be read"):
        converted(tmp_path / "elsewhere", base)


def test_weights_with_nan_leave_no_file(tmp_path, base):
    folder = write_factors(tmp_path / "peft", {Q: (np.ones((4, 64)), np.full((64, 4), np.nan))})
    with pytest.raises(ModelUnavailable, match="NaN"):
        ModelStore(tmp_path / "cache").fetch(ModelSpec(name="m", path=base, adapters=[Adapter(source=folder)]), print)
    assert [path for path in tmp_path.glob("cache/converted/*") if path.suffix != ".lock"] == []
