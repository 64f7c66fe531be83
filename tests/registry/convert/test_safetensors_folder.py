import numpy as np
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert.writer import write_f16
from tests.support.checkpoints import llama_repo

NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("layout", [{"shards": 3}, {"dtype": "F16"}, {"dtype": "F32"}])
def test_how_the_weights_are_stored_does_not_change_the_file(tmp_path, layout):
    plain, other = llama_repo().convert(tmp_path / "plain"), llama_repo().convert(tmp_path / "other", **layout)
    assert other.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: weights.pop(NORM), f"lack {NORM}"),
        (lambda weights: weights.pop("lm_head.weight"), "lack lm_head.weight"),
        (lambda weights: weights.update({NORM: np.ones(3, np.float32)}), r"shape \(3,\).*\(64,\)"),
        (lambda weights: weights.update({"model.q_norm.weight": weights[NORM]}), "doesn't use.*q_norm"),
        (lambda weights: weights[UP].fill(1e6), "too large for float16"),
        (lambda weights: weights[NORM].fill(np.nan), "NaN"),
    ],
)
def test_weights_that_would_give_another_model_are_refused(tmp_path, change, cause):
    repo = llama_repo()
    change(repo.weights)
    with pytest.raises(ModelUnavailable, match=cause):
        repo.convert(tmp_path)


def test_other_number_types_are_refused(tmp_path):
    with pytest.raises(ModelUnavailable, match="stored as 'I32'"):
        llama_repo().convert(tmp_path, dtype="I32")


@pytest.mark.parametrize(
    "name",
    [
        "model-0-of-2.safetensors",
        "model.safetensors.index.json",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda _: b"", lambda _: b"<html>Sign in</html>"])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    folder = llama_repo().write(tmp_path / "repo", shards=2)
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ModelUnavailable, match=f"{name} is damaged"):
        write_f16(folder, tmp_path / "model.gguf", lambda _: None)


def test_an_index_cannot_point_outside_the_repo(tmp_path):
    llama_repo().write(tmp_path)
    folder = llama_repo().write(tmp_path / "repo", shards=2)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')
    with pytest.raises(ModelUnavailable, match=r"has no model\.safetensors"):
        write_f16(folder, tmp_path / "model.gguf", lambda _: None)
