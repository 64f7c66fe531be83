"""Each rope setting, from the catalog's words to the engine's logits."""

import ctypes
from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.model.spec import Rope
from llamaserve.llama.loading.dry_load import measure_plan
from llamaserve.llama.loading.model import load
from llamaserve.registry.planning.rope import overrides
from scripts.published_models import real_model
from tests.support.described import describe
from tests.support.metadata import with_metadata
from tests.support.random_models import write_random_model
from tests.support.server import serve

YARN = {"scaling.type": "yarn", "scaling.factor": 3.0, "scaling.original_context_length": 128}


def model(path, architecture="llama", **rope):
    with with_metadata({f"{architecture}.rope.{key}": value for key, value in rope.items()}):
        return write_random_model(path, architecture)


def options(path, **rope):
    return LoadOptions(files=ModelFiles.of(path), context=512, rope=overrides(Rope(**rope), describe(path), 512))


def logits(path, **rope):
    tokens = (ctypes.c_int32 * 100)(*range(100))
    with closing(load(options(path, **rope), threads=1)) as loaded:
        assert llama_cpp.llama_decode(loaded.context, llama_cpp.llama_batch_get_one(tokens, len(tokens))) == 0
        return np.array(llama_cpp.llama_get_logits_ith(loaded.context, -1)[:256])


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize(
    ("in_file", "written"),
    [
        ({"freq_base": 5e5}, {"base": 5e5}),
        ({"scaling.factor": 4.0}, {"factor": 4}),
        (YARN, {"scaling": "yarn", "factor": 3, "original_context": 128}),
    ],
)
def test_a_setting_does_what_the_same_value_does_in_a_file(tmp_path, architecture, in_file, written):
    plain, scaled = (
        model(tmp_path / "plain.gguf", architecture),
        model(tmp_path / "scaled.gguf", architecture, **in_file),
    )
    expected = logits(scaled)
    assert not np.allclose(logits(plain), expected, atol=1e-4)
    assert np.array_equal(logits(plain, **written), expected)
    assert np.array_equal(logits(scaled, **written), expected)


def test_a_factor_applies_though_the_file_says_no_scaling(tmp_path):
    unscaled = model(tmp_path / "none.gguf", **{"scaling.type": "none"})
    assert np.array_equal(logits(unscaled, factor=4), logits(model(tmp_path / "four.gguf", **{"scaling.factor": 4.0})))


def test_none_turns_a_files_scaling_off(tmp_path):
    assert np.array_equal(
        logits(model(tmp_path / "y.gguf", **YARN), scaling="none"), logits(model(tmp_path / "p.gguf"))
    )


def test_sliding_window_layers_that_keep_their_own_values_are_reported(tmp_path):
    (notice,) = measure_plan(options(model(tmp_path / "gemma.gguf", "gemma3"), base=5e5, factor=2)).notices
    assert notice.code == "rope_partly_applied"
    assert "their own base of 10000 and their own scale" in notice.message
    assert not measure_plan(options(model(tmp_path / "llama.gguf"), base=5e5, factor=2)).notices


@pytest.mark.real_model
def test_each_key_changes_a_real_models_logprobs_and_restating_does_not(tmp_path):
    entries = {
        "plain": {},
        "base": {"rope": {"base": 1e6}},
        "linear": {"rope": {"scaling": "linear", "factor": 4}},
        "factor": {"rope": {"scaling": "linear", "factor": 2}},
        "yarn": {"rope": {"scaling": "yarn", "factor": 4}},
        "original": {"rope": {"scaling": "yarn", "factor": 4, "original_context": 512}},
        "restated": {"rope": {"base": 1e5, "factor": 1, "original_context": 8192}},
        "synonym": {"rope_freq_scale": 0.25},
    }
    shared = {"path": real_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "context": 512, "idle_unload": 0}
    with serve(tmp_path, {name: shared | entry for name, entry in entries.items()}) as server:
        found = {name: top_logprobs(server, name) for name in entries}
    assert found.pop("restated") == found["plain"]
    assert found.pop("synonym") == found["linear"]
    assert len(set(found.values())) == len(found)


def top_logprobs(server, name):
    messages = [{"role": "user", "content": "Name the largest planet of the solar system."}]
    reply = server.openai.chat.completions.create(
        model=name, messages=messages, max_tokens=1, logprobs=True, top_logprobs=5, extra_body={"ignore_eos": True}
    )
    return tuple(round(top.logprob, 3) for top in reply.choices[0].logprobs.content[0].top_logprobs)
