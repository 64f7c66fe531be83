import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert.config import parse_config
from tests.support.checkpoints import bert_repo, llama_repo

LLAMA, RERANKER = llama_repo().config, bert_repo(reranker=True).config


def test_default_quants():
    assert (parse_config(LLAMA).default_quant, parse_config(RERANKER).default_quant) == ("Q8_0", "F16")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"architectures": ["Qwen2ForCausalLM"]}, "'Qwen2ForCausalLM', and only Llama, "),
        (LLAMA | {"architectures": ["\x1b[2J"]}, r"'\\x1b\[2J'"),
        ({}, "names no architecture"),
        ([], "names no architecture"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ({"architectures": ["LlamaForCausalLM"]}, "has no vocab_size"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads to 0"),
        (LLAMA | {"head_dim": 15}, "odd size"),
        (LLAMA | {"rope_theta": 1e300}, "rope_theta"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        (RERANKER | {"position_embedding_type": "relative_key"}, "'relative_key'"),
        (RERANKER | {"id2label": {"0": "sad", "1": "glad"}}, "several labels"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(config, cause):
    with pytest.raises(ModelUnavailable, match=f"{cause}.*Use a GGUF repo"):
        parse_config(config)
