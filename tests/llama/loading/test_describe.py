import gguf
import pytest

from llamaserve.core.errors import BadModelFile
from llamaserve.core.model.spec import Rope
from tests.support import random_models
from tests.support.described import describe
from tests.support.metadata import with_metadata
from tests.support.puppet import Puppet
from tests.support.scripts import LLAMA3, chatml, llama3


def described(tmp_path, puppet, **metadata):
    with with_metadata(metadata):
        puppet.write(tmp_path / "model.gguf")
    return describe(tmp_path / "model.gguf")


def test_a_chat_model_is_described(tmp_path):
    info = described(tmp_path, llama3("Hi", context=2048, more_eos=["<|eot_id|>"]))
    assert (info.architecture, info.kind, info.trained_context, info.template) == ("llama", "chat", 2048, LLAMA3)
    assert (info.quantization, info.file_bytes) == ("F32", (tmp_path / "model.gguf").stat().st_size)
    vocabulary = info.vocabulary
    assert (vocabulary.bos.text, vocabulary.eos.text, vocabulary.adds_bos) == (
        "<|begin_of_text|>",
        "<|end_of_text|>",
        True,
    )
    assert [token.text for token in vocabulary.listed_eos] == ["<|end_of_text|>", "<|eot_id|>"]
    assert {token.text for token in vocabulary.end_of_generation} == {"<|end_of_text|>", "<|eot_id|>"}


def test_mistyped_markers_are_listed_and_words_are_not(tmp_path):
    normal = dict.fromkeys(["<|done|>", "[/INST]", "<｜User｜>", "<|the end|>", "◁end▷"], gguf.TokenType.NORMAL)
    normal["<|spare|>"] = gguf.TokenType.UNUSED
    types = normal | {"<think>": gguf.TokenType.USER_DEFINED}
    puppet = Puppet(["word", "<=>", "[i]"], None, list(types), types)
    special = described(tmp_path, puppet).vocabulary.special
    assert {text: token.type for text, token in special.items()} == {
        "<s>": "control",
        "</s>": "control",
        "<think>": "user_defined",
        **dict.fromkeys(normal, "normal"),
    }


def test_recommended_values_are_kept_unless_they_are_impossible(tmp_path):
    metadata = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 7.0,
        "general.sampling.min_p": float("nan"),
        "llama.rope.freq_base": 5e5,
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4.0,
    }
    info = described(tmp_path, chatml("Hi"), **metadata)
    assert info.sampling.model_dump(exclude_unset=True) == {"temperature": 0.6, "top_k": 20}
    assert info.rope == Rope(scaling="yarn", factor=4, base=5e5)


@pytest.mark.parametrize(("pooling", "kind"), [(0, "chat"), (1, "embedding"), (4, "rerank")])
def test_pooling_tells_the_kind(tmp_path, pooling, kind):
    assert described(tmp_path, chatml("Hi"), **{"llama.pooling_type": pooling}).kind == kind


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.999])
def test_a_cut_file_is_named(tmp_path, share):
    chatml("Hi").write(path := tmp_path / "cut.gguf")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(BadModelFile, match=r"cut\.gguf is cut short"):
        describe(path)


def test_an_unknown_architecture_is_named_as_text(tmp_path):
    chatml("Hi").write(path := tmp_path / "new.gguf")
    path.write_bytes(path.read_bytes().replace(b"llama", b"\x1b[2Jx"))
    with pytest.raises(BadModelFile, match=r"unknown model architecture: '\\x1b\[2Jx'"):
        describe(path)


def test_a_window_that_would_exhaust_the_memory_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(random_models, "WINDOW", 2**31)
    with pytest.raises(BadModelFile, match="sliding window"):
        describe(random_models.write_random_model(tmp_path / "wide.gguf", "gemma3"))


def test_a_missing_part_is_named(tmp_path):
    chatml("Hi").write(path := tmp_path / "big-00001-of-00002.gguf")
    with pytest.raises(BadModelFile, match=r"big-00002-of-00002\.gguf is missing"):
        describe(path)
