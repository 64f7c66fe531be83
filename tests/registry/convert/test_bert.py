import gguf
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert import FORMAT_VERSION, is_current
from tests.support.checkpoints import bert_repo, llama_repo
from tests.support.described import describe


def pooled(settings, *more_modules):
    repo = bert_repo()
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *more_modules]
    repo.files["modules.json"] = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in modules]
    repo.files["1_Pooling/config.json"] = settings
    return repo


@pytest.mark.parametrize(
    ("repo", "pooling"),
    [
        (bert_repo(), "MEAN"),
        (pooled({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ("Normalize", "2")), "CLS"),
        (pooled({"pooling_mode": "lasttoken"}), "LAST"),
        (bert_repo(reranker=True), "RANK"),
    ],
)
def test_pooling_follows_the_repo(tmp_path, repo, pooling):
    path = repo.convert(tmp_path)
    assert gguf.GGUFReader(path).fields["bert.pooling_type"].contents() == gguf.PoolingType[pooling]
    assert describe(path).kind == ("rerank" if pooling == "RANK" else "embedding")


@pytest.mark.parametrize(
    ("repo", "cause"),
    [
        (pooled({"pooling_mode_max_tokens": True}), "max_tokens"),
        (pooled({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}), "cls_token and mean_tokens"),
        (pooled({"pooling_mode": "mean"}, ("Dense", "2_Dense")), "'Dense' module"),
    ],
)
def test_vectors_that_the_engine_cannot_make_are_refused(tmp_path, repo, cause):
    with pytest.raises(ModelUnavailable, match=cause):
        repo.convert(tmp_path)


def test_an_old_checkpoint_gives_the_same_file(tmp_path):
    old = bert_repo()
    old.weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in old.weights.items()
    } | {"cls.predictions.bias": old.weights["pooler.dense.bias"]}
    assert old.convert(tmp_path / "old").read_bytes() == bert_repo().convert(tmp_path / "new").read_bytes()


@pytest.mark.parametrize(
    ("settings", "prefixes"),
    [
        ({"prompts": {}, "default_prompt_name": None}, {}),
        ({"prompts": {"query": "Q: ", "document": "", "passage": "P: "}}, {"query": "Q: ", "document": "P: "}),
        ({"prompts": {"sts": "S: ", "document": ""}, "default_prompt_name": "sts"}, {"default": "S: ", "document": ""}),
    ],
)
def test_the_repos_prompts_are_kept(tmp_path, settings, prefixes):
    repo = bert_repo()
    repo.files["config_sentence_transformers.json"] = settings
    assert describe(repo.convert(tmp_path)).prefixes == prefixes


def test_a_mean_that_leaves_out_the_prompt_is_refused(tmp_path):
    repo = pooled({"pooling_mode": "mean", "include_prompt": False})
    repo.files["config_sentence_transformers.json"] = {"prompts": {"query": "Q: "}}
    with pytest.raises(ModelUnavailable, match="leaves its prompt out"):
        repo.convert(tmp_path)


@pytest.mark.parametrize(("repo", "stays"), [(bert_repo(), False), (llama_repo(), True)])
def test_only_a_bert_of_the_first_version_needs_converting_again(tmp_path, repo, stays):
    path = repo.convert(tmp_path)
    assert (is_current(path, 1), is_current(path, FORMAT_VERSION)) == (stays, True)
