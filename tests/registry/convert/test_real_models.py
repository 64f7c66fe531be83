import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.llama.loading.header import read_header
from scripts.published_models import real_model
from tests.support.described import describe

pytestmark = pytest.mark.real_model


def test_smollm2_keeps_its_template_end_token_and_way_of_splitting():
    path = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    info = describe(path)
    assert (info.kind, info.trained_context, info.quantization) == ("chat", 8192, "Q8_0")
    assert "<|im_start|>assistant" in info.template
    assert [token.text for token in info.vocabulary.listed_eos] == ["<|im_end|>"]
    assert read_header(ModelFiles.of(path)).get("tokenizer.ggml.pre", str) == "smollm"
