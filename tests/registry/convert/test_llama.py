import gguf
import numpy as np
import pytest

from llamaserve.core.errors import ModelUnavailable
from tests.support.checkpoints import llama_repo, llama_states
from tests.support.logits import TOKENS, last_logits

FREQUENCIES = 10_000 ** -(np.arange(0, 16, 2) / 16)
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
SMOLLM3 = {"architectures": ["SmolLM3ForCausalLM"], "num_hidden_layers": 4, "rope_theta": 10_000}


def expected_logits(repo, frequencies=None):
    head = repo.weights.get("lm_head.weight", repo.weights["model.embed_tokens.weight"])
    return head @ llama_states(repo, TOKENS, frequencies)[-1]


@pytest.mark.parametrize("config", [{}, {"tie_word_embeddings": True}, {"head_dim": 32}, {"attention_bias": True}])
def test_the_engine_computes_what_the_checkpoint_means(tmp_path, config):
    repo = llama_repo(**config)
    assert last_logits(repo.convert(tmp_path)) == pytest.approx(expected_logits(repo), abs=0.02)


@pytest.mark.parametrize(
    ("config", "frequencies"),
    [
        ({"rope_theta": 100}, FREQUENCIES**0.5),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100}}, FREQUENCIES**0.5),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, FREQUENCIES / 4),
        # In 32 tokens the first pair turns 5.1 times and is kept, the second 1.6 times, and the rest less than once.
        ({"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}, FREQUENCIES / [1, 3.2995, *[8] * 6]),
    ],
)
def test_rope_settings_reach_the_engine(tmp_path, config, frequencies):
    repo = llama_repo(**config)
    logits = last_logits(repo.convert(tmp_path))
    assert logits == pytest.approx(expected_logits(repo, frequencies), abs=0.02)
    assert logits != pytest.approx(expected_logits(repo), abs=0.1)


def test_smollm3_has_no_rope_in_every_fourth_layer(tmp_path):
    repo = llama_repo(**SMOLLM3, no_rope_layers=[1, 1, 1, 0])
    logits = last_logits(repo.convert(tmp_path))
    assert logits == pytest.approx(expected_logits(repo), abs=0.02)
    assert logits != pytest.approx(expected_logits(llama_repo(num_hidden_layers=4)), abs=0.1)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"no_rope_layers": [1, 0, 1, 0]}, "every fourth"),
        ({"no_rope_layer_interval": 2}, "every fourth"),
        ({"use_sliding_window": True}, "use_sliding_window"),
    ],
)
def test_a_smollm3_that_the_engine_would_run_wrongly_is_refused(tmp_path, config, cause):
    with pytest.raises(ModelUnavailable, match=cause):
        llama_repo(**SMOLLM3, **config).convert(tmp_path)


def test_yarn_settings_are_written(tmp_path):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "beta_fast": 8}
    fields = gguf.GGUFReader(llama_repo(rope_scaling=yarn).convert(tmp_path)).fields
    written = {key.split(".")[-1]: field.contents() for key, field in fields.items() if ".rope.scaling." in key}
    assert written == {"type": "yarn", "factor": 4, "original_context_length": 16, "yarn_beta_fast": 8}


def test_the_eos_list_and_sampling_come_from_generation_config(tmp_path):
    repo = llama_repo(eos_token_id=260)
    repo.files["generation_config.json"] = {"eos_token_id": [261, 9999], "temperature": 0.5, "top_k": 20, "top_p": None}
    fields = gguf.GGUFReader(repo.convert(tmp_path)).fields
    assert fields["tokenizer.ggml.eos_token_ids"].contents() == [261, 260]
    sampling = {key: field.contents() for key, field in fields.items() if key.startswith("general.sampling")}
    assert sampling == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}
