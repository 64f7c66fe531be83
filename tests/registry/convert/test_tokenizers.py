import json

import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert.config import parse_config
from llamaserve.registry.convert.tokenizers import check_tokenizer, pretokenizer_name
from tests.support.checkpoints import BYTE_LEVEL, bert_repo, llama_repo, roberta_repo

UNIGRAM = roberta_repo().files["tokenizer.json"]
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer(*splitters, **model):
    return {"model": {"merges": ["a b"], **model}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters}}


def split(pattern, behavior="Isolated", invert=False):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return step, BYTE_LEVEL | {"use_regex": False}


@pytest.mark.parametrize(
    ("described", "name"),
    [
        (tokenizer(BYTE_LEVEL), "gpt-2"),
        (tokenizer({"type": "Digits", "individual_digits": True}, BYTE_LEVEL), "smollm"),
        (tokenizer(*split(LLAMA3), ignore_merges=True), "llama-bpe"),
        (tokenizer(*split(LLAMA3, "Removed", invert=True)), "dbrx"),
        (tokenizer(*split(LLAMA3.replace("{1,3}", ""))), "qwen2"),
        (tokenizer(*split(TEKKEN), ignore_merges=True), "tekken"),
    ],
)
def test_the_name_follows_from_the_patterns(described, name):
    assert pretokenizer_name(described) == name


@pytest.mark.parametrize(
    ("repo", "described", "cause"),
    [
        (llama_repo, tokenizer(byte_fallback=True), "SentencePiece"),
        (llama_repo, tokenizer(), "splits text in a way"),
        (llama_repo, tokenizer(*split(LLAMA3.replace("{1,3}", "{1,4}"))), "splits text in a way"),
        (llama_repo, tokenizer(split(LLAMA3)[0]), "splits text in a way"),
        (llama_repo, tokenizer(BYTE_LEVEL | {"add_prefix_space": True}), "'ByteLevel' step"),
        (llama_repo, tokenizer({"type": "Metaspace"}), "'Metaspace' step"),
        (llama_repo, [], "damaged"),
        (bert_repo, tokenizer(BYTE_LEVEL), "neither BERT's WordPiece nor Unigram"),
        (bert_repo, UNIGRAM | {"normalizer": {"type": "Lowercase"}}, "'Lowercase' step"),
        (bert_repo, UNIGRAM | {"pre_tokenizer": None}, "splits text in a way"),
        (bert_repo, UNIGRAM | {"post_processor": None}, "puts tokens around a text"),
        (bert_repo, UNIGRAM | {"model": {"type": "Unigram", "byte_fallback": True}}, "falls back to bytes"),
        (bert_repo, UNIGRAM | {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "?"}}, "damaged"),
    ],
)
def test_a_tokenizer_that_the_engine_would_get_wrong_is_refused_before_the_weights(tmp_path, repo, described, cause):
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    with pytest.raises(ModelUnavailable, match=cause):
        check_tokenizer(parse_config(repo().config), tmp_path)
