import numpy as np
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.requests import EmbedRequest, RerankRequest
from tests.support.checkpoints import bert_logit, bert_repo, bert_states, roberta_repo
from tests.support.described import describe
from tests.support.encoders import open_encoder

TOKENIZER = roberta_repo().files["tokenizer.json"]
IDS = {text: id for id, (text, _) in enumerate(TOKENIZER["model"]["vocab"])}


def ids(pieces):
    return [IDS[piece] for piece in pieces.split()]


def bert_with_unigram(**options):
    repo = bert_repo(**options)
    repo.files["tokenizer.json"] = TOKENIZER
    return repo


@pytest.mark.parametrize("repo", [bert_with_unigram(), roberta_repo()], ids=["BERT", "XLM-RoBERTa"])
def test_a_text_gets_its_likeliest_pieces_and_the_vector_that_the_checkpoint_means(tmp_path, repo):
    expected = {
        "abc": "▁a bc",
        "ab": "▁ab",
        "  c   d ": "▁ c ▁ d",
        "語éé": "▁ 語 <unk>",
        "a</s>": "▁a <unk>",
    }
    path = repo.convert(tmp_path)
    rows = open_encoder(path, 64).encode(EmbedRequest(inputs=list(expected))).rows
    for row, pieces in zip(rows, expected.values(), strict=True):
        mean = bert_states(bert_repo(), ids(f"<s> {pieces} </s>")).mean(0)
        assert row == pytest.approx(mean / np.linalg.norm(mean), abs=0.002)
    assert describe(path).trained_context == 64


def test_a_roberta_reranker_has_two_closing_tokens_inside_a_pair(tmp_path):
    encoder, bert = open_encoder(roberta_repo(reranker=True).convert(tmp_path), 64), bert_repo(reranker=True)
    ((score,),) = encoder.encode(RerankRequest(query="ab", documents=["abc"])).rows
    assert score == pytest.approx(bert_logit(bert, bert_states(bert, ids("<s> ▁ab </s> </s> ▁a bc </s>"))), abs=0.005)


def test_a_reranker_whose_second_segment_would_be_lost_is_refused(tmp_path):
    with pytest.raises(ModelUnavailable, match="two segments"):
        bert_with_unigram(reranker=True).convert(tmp_path)
