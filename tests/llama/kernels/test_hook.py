"""The installed kernels in real contexts. tests/worker holds them to the engine's with caches, drafts and pictures."""

from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.kernels import find_library, workspace_bytes
from llamaserve.core.model.plan import DraftPlan, LoadOptions
from llamaserve.install.kernels import why_no_kernels
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.kernels import check
from llamaserve.llama.loading.model import load
from llamaserve.llama.vocabulary import Vocabulary
from llamaserve.registry.tiny_model import write_tiny_model
from llamaserve.scheduler.backend import Span
from scripts.published_models import real_model
from tests.support.nodes import node
from tests.support.random_models import write_random_model


def loaded(path, threads=1, draft=None, **options):
    options = {"context": 512, "kernels": find_library()} | options
    return closing(load(LoadOptions(files=ModelFiles.of(path), **options), threads, draft=draft))


def nodes_in_a_step(model):
    backend = LlamaBackend(model)
    before = model.kernels.nodes_run
    backend.decode([Span(0, 0, [5, 6, 7], 1)])
    return model.kernels.nodes_run - before


def test_set_up_has_installed_the_kernels():
    assert why_no_kernels() is None


@pytest.mark.slow
def test_they_agree_with_the_engine_s_for_each_type(tmp_path):
    check.compare_with_engine(find_library(), write_tiny_model(tmp_path / "tiny.gguf", quantized=False))
    assert len(list(tmp_path.glob("Q*.gguf"))) == 5


@pytest.mark.parametrize(("architecture", "layers"), [("llama", 2), ("gemma3", 6), ("qwen35", 1)])
@pytest.mark.parametrize(("kv_cache", "is_covered"), [("f16", True), ("q8_0", True), ("q4_0", False)])
def test_each_layer_of_attention_is_ours_unless_its_cache_is_not_covered(
    tmp_path, architecture, layers, kv_cache, is_covered
):
    with loaded(write_random_model(tmp_path / "model.gguf", architecture), kv_cache=kv_cache) as model:
        assert nodes_in_a_step(model) == (layers if is_covered else 0)


def test_layers_on_a_node_are_never_touched(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", "gemma3")
    with node() as remote, loaded(path, rpc=(remote.address,), gpu_layers=5) as model:  # with the output layer
        assert nodes_in_a_step(model) == 2


def test_a_drafter_has_kernels_and_scratch_memory_of_its_own(tmp_path):
    path, small = write_random_model(tmp_path / "a.gguf", "gemma3"), write_random_model(tmp_path / "b.gguf", "llama")
    with loaded(path, draft=DraftPlan(ModelFiles.of(small), is_head=False)) as model:
        assert (nodes_in_a_step(model), nodes_in_a_step(model.drafter)) == (6, 2)


def test_scratch_memory_stays_within_the_plan_on_any_number_of_threads(tmp_path):
    path, rows = write_random_model(tmp_path / "model.gguf", "llama"), []
    for threads in 1, 9:
        with loaded(path, threads) as model:
            assert model.kernels.workspace_bytes <= workspace_bytes()
            backend = LlamaBackend(model)
            backend.decode([Span(0, 0, list(range(200)), 1)])
            rows.append(backend.logits(0).copy())
    np.testing.assert_allclose(*rows, atol=1e-4)


def perplexity(path, kernels, length):
    with loaded(path, threads=None, context=length, kernels=kernels) as model:
        backend, surprise = LlamaBackend(model), 0
        ids = Vocabulary(model.model).tokenize_text(" ".join(" ".join(topics.values()).split())[: 6 * length])
        for start in range(0, length, backend.max_logits):
            backend.decode([Span(0, start, ids[start : start + backend.max_logits], backend.max_logits)])
            for row in range(backend.max_logits):
                logits = backend.logits(row) - backend.logits(row).max()
                surprise += np.log(np.exp(logits).sum()) - float(logits[ids[start + row + 1]])
        return np.exp(surprise / length)


@pytest.mark.real_model
def test_a_published_model_s_perplexity_is_the_engine_s():
    path = real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert perplexity(path, find_library(), 1024) == pytest.approx(perplexity(path, None, 1024), rel=0.005)
