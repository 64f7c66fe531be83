import numpy as np
import pytest

from llamaserve.core.errors import BadModelFile, InvalidRequest
from llamaserve.core.model.spec import Rope
from llamaserve.core.requests import EmbedRequest, RerankRequest
from llamaserve.llama.vocabulary import Vocabulary
from tests.support.checkpoints import bert_ids, bert_repo, bert_states, llama_repo, llama_states, roberta_repo
from tests.support.encoders import open_encoder, rewrite
from tests.support.random_models import TOKENS, write_random_model

BERT = bert_repo()
CLS, SEP = 2, 3


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return BERT.convert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def encoder(path):
    return open_encoder(path)


def embed(encoder, *inputs, **options):
    return encoder.encode(EmbedRequest(inputs=inputs, **options))


def unit(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=0.003)


def mean_state(text):
    return bert_states(BERT, [CLS, *bert_ids(BERT, text), SEP]).mean(0)


def test_each_input_gets_its_own_vector_however_they_share_steps(encoder):
    texts = ["", *"abcdefghijklmnopqrstuvwxyz" * 3, *(f"word {'xy' * n}" for n in range(29))]
    result = embed(encoder, *texts)
    assert [list(row) for row in result.rows] == [unit(mean_state(text)) for text in texts]
    assert result.tokens == sum(len(bert_ids(BERT, text)) + 2 for text in texts)
    assert result.notices == ()


def test_framed_token_ids_are_taken_as_they_are(encoder):
    ids = [CLS, 7, 8, SEP]
    assert list(embed(encoder, ids, prefix="a ").rows[0]) == unit(bert_states(BERT, ids).mean(0))


@pytest.mark.parametrize("ids", [[7, 8], [CLS, 7], [7, SEP], [CLS], [SEP, 7, CLS], [CLS, 9906, SEP], [7] * 99])
def test_other_token_ids_are_refused_with_langchains_fix(encoder, ids):
    with pytest.raises(InvalidRequest, match=r"input\[1\] .*check_embedding_ctx_length=False"):
        embed(encoder, "cat", ids)


def windowed(*texts):
    states = [mean_state(text) for text in texts]
    return sum(
        len(bert_ids(BERT, text)) * state / np.linalg.norm(state) for text, state in zip(texts, states, strict=True)
    )


def test_a_long_input_is_the_weighted_mean_of_its_windows(encoder):
    parts = "a " * 62, "b " * 62, "c " * 20
    long = "".join(parts)
    result = embed(encoder, "cat", long, "dog", [CLS, *bert_ids(BERT, long), SEP])
    expected = mean_state("cat"), windowed(*parts), mean_state("dog"), windowed(*parts)
    assert [list(row) for row in result.rows] == list(map(unit, expected))
    assert result.tokens == 2 * 5 + 2 * (64 + 64 + 22)
    assert [(notice.code, notice.message[-19:]) for notice in result.notices] == [
        ("input_split", "input[1], input[3].")
    ]
    assert list(embed(encoder, long, dimensions=16).rows[0]) == unit(windowed(*parts)[:16])


def test_a_prefix_opens_every_window(encoder):
    first, second = (mean_state(f"query {text}") for text in ("a " * 57, "b " * 19))
    expected = 57 * first / np.linalg.norm(first) + 19 * second / np.linalg.norm(second)
    result = embed(encoder, "cat", "a " * 57 + "b " * 19, prefix="query ")
    assert [list(row) for row in result.rows] == [unit(mean_state("query cat")), unit(expected)]


def test_a_request_has_a_limit_on_what_is_split(encoder, monkeypatch):
    monkeypatch.setattr("llamaserve.llama.encoding.inputs._MOST_SPLIT_TOKENS", 300)
    assert len(embed(encoder, "a " * 200, *["b " * 60] * 9).rows) == 10
    for texts in (["a " * 200] * 2, ["a " * 10**5]):
        with pytest.raises(InvalidRequest, match="limit of 300 tokens"):
            embed(encoder, *texts)


def test_dimensions_cuts_and_then_normalises(encoder):
    assert list(embed(encoder, "cat", dimensions=16).rows[0]) == unit(mean_state("cat")[:16])


def test_a_markers_name_in_the_text_stays_text(encoder):
    assert embed(encoder, "[SEP]").rows == embed(encoder, "[ sep ]").rows


def test_the_limit_itself_fits(encoder):
    assert embed(encoder, "a " * 62).tokens == 64


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", "a " * 63], {"truncate": False}, r"is 64 tokens, and input\[1\] has 65\. .*truncate"),
        ([[CLS, *[7] * 63, SEP]], {"truncate": False}, r"input\[0\] has 65"),
        (["a " * 10**6], {"truncate": False}, r"input\[0\] has more than 128"),
        (["a", [7, 59]], {}, r"input\[1\] has the token id 59.*0 to 58"),
        (["a"], {"prefix": "b " * 62}, "no room for text"),
        ([[-1]], {}, "token id -1"),
        ([[2**70]], {"truncate": True}, "token id"),
        ([[]], {}, r"input\[0\] is empty"),
        (["\ud800"], {}, "surrogate"),
        (["a"], {"dimensions": 65}, "from 1 to 64"),
        (["a"], {"dimensions": 0}, "from 1 to 64"),
    ],
)
def test_refusals(encoder, inputs, options, message):
    with pytest.raises(InvalidRequest, match=message):
        embed(encoder, *inputs, **options)


def test_truncation_keeps_the_start_and_the_closing_marker_and_says_so(encoder):
    result = embed(encoder, "cat", "a " * 62 + "b c", [CLS, *bert_ids(BERT, "a " * 99), SEP], truncate=True)
    assert [list(row) for row in result.rows[1:]] == [unit(mean_state("a " * 62))] * 2
    assert [notice.message for notice in result.notices] == [
        "Cut to the model's limit of 64 tokens: input[1], input[2]."
    ]


def test_a_long_text_of_few_tokens_is_read_to_its_end(encoder):
    assert embed(encoder, "a" + " " * 50_000 + "b\0").rows == embed(encoder, "a b").rows


def test_a_huge_text_is_not_read_to_its_end(encoder, monkeypatch):
    read, run = [], Vocabulary.tokenize_text
    monkeypatch.setattr(
        Vocabulary, "tokenize_text", lambda self, text, **how: read.append(text) or run(self, text, **how)
    )
    assert embed(encoder, "a " * 10**6, truncate=True).tokens == 64
    assert 0 < sum(map(len, read)) < 10_000


@pytest.mark.parametrize(("options", "limit"), [({"context": 20}, 20), ({"rope": Rope(scaling="yarn", factor=4)}, 64)])
def test_the_catalog_can_lower_the_limit_but_not_stretch_a_table_of_positions(path, options, limit):
    assert embed(open_encoder(path, **options), "a " * 200, truncate=True).tokens == limit


def test_the_wrong_kind_of_request_is_refused(encoder):
    with pytest.raises(InvalidRequest, match="can't rerank"):
        encoder.encode(RerankRequest(query="a", documents=["b"]))


def test_output_that_is_not_a_number_is_an_error(path):
    broken = rewrite(path, tensors={"blk.1.layer_output_norm.bias": np.full(64, np.nan, np.float32)})
    with pytest.raises(BadModelFile, match="not a number"):
        embed(open_encoder(broken), "a")


@pytest.mark.parametrize("adds_eos", [True, False, None])
def test_a_decoder_pools_at_its_end_token_and_forgets_each_step(tmp_path, adds_eos):
    repo, eos = llama_repo(), 259
    metadata = {"llama.pooling_type": 3, "tokenizer.ggml.add_eos_token": adds_eos}
    decoder = open_encoder(rewrite(repo.convert(tmp_path), metadata=metadata))
    texts = [letter * length for letter in "bcd" for length in (1, 20, 63)] * 3
    expected = [unit(llama_states(repo, [ord(letter) - 33 for letter in text] + [eos])[-1]) for text in texts]
    assert [list(row) for row in embed(decoder, *texts).rows] == expected


def test_an_early_qwen3_embedder_ends_with_endoftext_and_not_its_chat_marker(tmp_path):
    base = write_random_model(tmp_path / "m.gguf", "llama", markers=["<|endoftext|>"])
    norms = {f"blk.{n}.attn_{part}_norm.weight": np.ones(64, np.float32) for n in range(2) for part in "qk"}
    qwen = open_encoder(rewrite(base, "qwen3", {"qwen3.pooling_type": 3}, norms))
    assert embed(qwen, "hi").rows == embed(qwen, [*b"hi", len(TOKENS)]).rows


def test_an_early_roberta_conversion_gets_its_start_token(tmp_path):
    path = roberta_repo().convert(tmp_path)
    early = rewrite(path, metadata={"tokenizer.ggml.add_bos_token": None, "tokenizer.ggml.precompiled_charsmap": None})
    assert list(embed(open_encoder(early), "ab").rows[0]) == unit(np.array(embed(open_encoder(path), "ab").rows[0]))


def test_a_model_with_no_frame_takes_only_ids_that_its_tokenizer_would_give(tmp_path):
    plain = open_encoder(rewrite(write_random_model(tmp_path / "m.gguf", "llama"), metadata={"llama.pooling_type": 1}))
    assert embed(plain, [*b"hi", 256]).rows == embed(plain, "hi\0\1").rows
    for foreign in ([*b"hi", 0, 1], [200, 201]):
        with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
            embed(plain, foreign)
