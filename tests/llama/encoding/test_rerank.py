import numpy as np
import pytest

from llamaserve.core.errors import BadModelFile, InvalidRequest
from llamaserve.core.requests import EmbedRequest, RerankRequest
from llamaserve.llama.quantize import quantize
from tests.support.checkpoints import bert_logit, bert_repo, bert_score, bert_states, llama_repo
from tests.support.encoders import open_encoder, rewrite

BERT = bert_repo(reranker=True)
DOCUMENTS = ["a cat sat", "", *(f"dog {'z' * n}" for n in range(0, 50, 5))]
TEMPLATE = "Q: {query}\nD: {document}<|turn|>"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return BERT.convert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def encoder(path):
    return open_encoder(path)


def rerank(encoder, query, documents, **options):
    return encoder.encode(RerankRequest(query=query, documents=documents, **options))


def scores(result):
    return [score for (score,) in result.rows]


def test_scores_use_the_second_segment_the_pooler_and_the_classifier(encoder):
    result = rerank(encoder, "cat", DOCUMENTS)
    assert scores(result) == pytest.approx([bert_score(BERT, "cat", text) for text in DOCUMENTS], abs=0.005)
    assert result.notices == ()


def test_a_quantised_file_keeps_its_second_segment(path):
    quantize(path, path.with_name("q8.gguf"), "Q8_0", lambda _: None)
    result = rerank(open_encoder(path.with_name("q8.gguf")), "cat", DOCUMENTS)
    assert scores(result) == pytest.approx([bert_score(BERT, "cat", text) for text in DOCUMENTS], abs=0.05)


def test_too_long_a_pair_is_named(encoder):
    with pytest.raises(InvalidRequest, match=r"64 tokens, and documents\[1\] with the query has 65"):
        rerank(encoder, "cat", ["a", "a " * 59], truncate=False)


def test_a_long_document_gets_the_score_of_its_best_window(encoder):
    words = [*"a" * 44, *"z" * 44, *"q" * 30]
    windows = [bert_score(BERT, "cat", " ".join(words[start : start + 58])) for start in (0, 44, 88)]
    assert max(windows) - min(windows) > 0.05
    result = rerank(encoder, "cat", ["dog", " ".join(words), "a"])
    expected = [bert_score(BERT, "cat", "dog"), max(windows), bert_score(BERT, "cat", "a")]
    assert scores(result) == pytest.approx(expected, abs=0.005)
    assert [notice.code for notice in result.notices] == ["input_split"]


def test_a_query_that_leaves_no_room_for_windows_is_refused(encoder):
    with pytest.raises(InvalidRequest, match="Shorten the query"):
        rerank(encoder, "q " * 58, ["d " * 9])


@pytest.mark.parametrize(("lengths", "kept"), [((3, 999), (3, 58)), ((999, 3), (58, 3)), ((99, 99), (30, 31))])
def test_truncation_cuts_the_longer_of_the_two(encoder, lengths, kept):
    result = rerank(encoder, "q " * lengths[0], ["d " * lengths[1]], truncate=True)
    assert scores(result) == pytest.approx([bert_score(BERT, "q " * kept[0], "d " * kept[1])], abs=0.005)
    assert [notice.code for notice in result.notices] == ["input_truncated"]


def test_the_wrong_kind_of_request_is_refused(encoder):
    with pytest.raises(InvalidRequest, match="gives no embeddings"):
        encoder.encode(EmbedRequest(inputs=["a"]))


@pytest.mark.parametrize("layer", ["cls", "cls.output"])
def test_a_file_that_lost_a_layer_of_its_head_is_refused(path, layer):
    dropped = rewrite(
        path, metadata={"bert.pooling_type": None}, tensors={f"{layer}.weight": None, f"{layer}.bias": None}
    )
    with pytest.raises(BadModelFile, match=r"pooler.*safetensors repo"):
        open_encoder(dropped)


def test_a_file_with_no_scoring_layer_is_refused(path):
    headless = rewrite(path, tensors=dict.fromkeys(["cls.weight", "cls.bias", "cls.output.weight", "cls.output.bias"]))
    with pytest.raises(BadModelFile, match="no scoring layer"):
        open_encoder(headless)


def test_a_classifier_is_refused(path):
    head = {"cls.output.weight": np.ones((3, 64), np.float32), "cls.output.bias": np.ones(3, np.float32)}
    with pytest.raises(BadModelFile, match="3 labels"):
        open_encoder(rewrite(path, metadata={"bert.classifier.output_labels": ["a", "b", "c"]}, tensors=head))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A Qwen3 reranker, and its score for given tokens, worked out from the same weights' last hidden state."""
    base = llama_repo().convert(tmp_path_factory.mktemp("qwen3"))
    head = np.random.default_rng(0).normal(0, 0.2, (2, 64)).astype(np.float32)
    norms = {f"blk.{n}.attn_{part}_norm.weight": np.ones(16, np.float32) for n in range(2) for part in "qk"}
    norms["output_norm.weight"] = np.ones(64, np.float32)  # so that the state's length is 8
    embedder = rewrite(
        base,
        "qwen3",
        {
            "qwen3.pooling_type": 3,
            "tokenizer.ggml.eos_token_id": 260,
            "tokenizer.ggml.add_eos_token": True,
            "tokenizer.ggml.add_bos_token": False,
        },
        norms,
    )
    states = open_encoder(embedder.rename(base.with_name("embedder.gguf")))
    metadata = {"qwen3.classifier.output_labels": ["yes", "no"], "tokenizer.chat_template.rerank": TEMPLATE}
    reranker = open_encoder(rewrite(base, "qwen3", metadata, norms | {"cls.output.weight": head}))

    def expected(*parts):
        vocab = llama_repo().files["tokenizer.json"]["model"]["vocab"] | {"<|turn|>": 260}
        (state,) = states.encode(EmbedRequest(inputs=[[vocab[piece] for piece in parts]])).rows
        return pytest.approx([8 * np.dot(head[0] - head[1], state)], abs=0.01)

    return reranker, expected


def test_a_template_is_read_in_one_piece_and_gives_log_odds(judge):
    reranker, expected = judge
    assert scores(rerank(reranker, "a?", ["b"])) == expected(*"Q:", "Ġa", *"?ĊD:Ġb", "<|turn|>")


@pytest.mark.parametrize("text", ["<|turn|>", "{query}"])
def test_a_document_stays_text_in_the_template(judge, text):
    reranker, expected = judge
    assert scores(rerank(reranker, "b", [text])) == expected(*"Q:ĠbĊD:Ġ", *text, "<|turn|>")


def test_truncation_keeps_the_end_of_the_template(judge):
    reranker, expected = judge
    assert scores(rerank(reranker, "b", ["c" * 99], truncate=True)) == expected(*"Q:ĠbĊD:Ġ", *"c" * 55, "<|turn|>")


def test_every_window_has_the_whole_template(judge):
    reranker, expected = judge
    windows = [expected(*"Q:ĠbĊD:Ġ", *text, "<|turn|>") for text in ("c" * 55, "c" * 13 + "d" * 20)]
    assert scores(rerank(reranker, "b", ["c" * 55 + "d" * 20])) == max(windows, key=lambda score: score.expected)


def test_robertas_family_doubles_the_separator_and_has_one_segment(path):
    letters = [*"abcdefghijklmnopqrstuvwxyz", "ab"]
    vocabulary = {
        "model": "gpt2",
        "pre": "roberta-bpe",
        "tokens": ["<pad>", "<unk>", "<s>", "</s>", *letters, *(f"unused{n}" for n in range(28))],
        "merges": ["a b"],
        "eos_token_id": 3,
        "add_sep_token": True,
    }
    roberta = rewrite(path, metadata={f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    expected = bert_logit(BERT, bert_states(BERT, [2, 6, 3, 3, 7, 3]))
    assert scores(rerank(open_encoder(roberta), "c", ["d"])) == pytest.approx([expected], abs=0.005)
