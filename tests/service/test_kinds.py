import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.spec import ModelSpec
from llamaserve.service.models.card import expected_kind
from tests.support.checkpoints import bert_repo, llama_repo


@pytest.mark.parametrize(
    ("repo", "kind"), [(bert_repo(), "embedding"), (bert_repo(reranker=True), "rerank"), (llama_repo(), None)]
)
def test_a_file_that_the_engine_has_not_read_is_known_by_its_first_bytes(tmp_path, repo, kind):
    path = repo.convert(tmp_path)
    assert expected_kind(ModelSpec(name="m", path=path), ModelFiles.of(path)) == kind


@pytest.mark.parametrize(
    ("repo", "kind"),
    [
        ("Qwen/Qwen3-Embedding-0.6B-GGUF", "embedding"),
        ("nomic-ai/nomic-embed-text-v1.5-GGUF", "embedding"),
        ("intfloat/e5-small-v2", "embedding"),
        ("gpustack/bge-reranker-v2-m3-GGUF", "rerank"),
        ("someone/openPangu-Embedded-7B", None),
        ("someone/llama-untied-embeddings", None),
        ("ggml-org/gemma-4-E2B-it-GGUF", None),
    ],
)
def test_a_repo_that_is_not_downloaded_is_known_by_its_name(repo, kind):
    assert expected_kind(ModelSpec(name="m", hf=repo), None) == kind
