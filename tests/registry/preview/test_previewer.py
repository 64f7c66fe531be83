"""A preview is held to the plan that the same model gets from dry loads."""

import random
import struct
from dataclasses import replace

import pytest

from benchmarks import hybrid
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.shipped import shipped_catalog
from llamaserve.registry.gguf_file import TOKEN_COUNT, leading_metadata, parse_leading_metadata
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.preview.previewer import Machine
from llamaserve.registry.preview.remote import RemoteModel, shipped_figures
from llamaserve.registry.preview.shape import Shape
from llamaserve.registry.preview.speed import Throughput
from scripts.published_models import real_files
from tests.support import shapes

GIB = 2**30
CPU = Throughput(bytes=50e9, operations=400e9)
SPEC = ModelSpec(name="m")
SHAPES = {
    "tied": shapes.PUBLISHED["Llama 3.2 1B"],
    "dense": shapes.PUBLISHED["Llama 3 8B"],
    "mixture": shapes.PUBLISHED["Qwen3 30B A3B"],
    "window": shapes.Shape(34, 2560, 8, 4, 256, 10240, 262144, 131072, tied=True, window=1024),
}


def machine(ram, vram=0):
    return Machine([Device("GPU", "imagined", vram * GIB, vram * GIB)] if vram else [], ram * GIB, CPU)


def as_remote(path, planner):
    """Returns what the Hub would tell of this file."""
    info = planner.describe(ModelFiles.of(path))
    shape = Shape.from_metadata(leading_metadata(path), info.parameters)
    return RemoteModel(hf="o/m", quant="Q4_K_M", parameters=info.parameters, shape=shape, weights=path.stat().st_size)


def assert_agree(expected, real):
    ours, theirs = expected.options, real.options
    assert (bool(expected.paged), expected.reduced, ours.kv_cache) == (bool(real.paged), real.reduced, theirs.kv_cache)
    # A context takes what the weights leave, so one layer more on the card changes it much.
    if ours.gpu_layers == theirs.gpu_layers:
        assert ours.context == pytest.approx(theirs.context, rel=0.25)
    assert (ours.gpu_layers, ours.cpu_experts) == pytest.approx((theirs.gpu_layers, theirs.cpu_experts), abs=2)
    assert expected.device_bytes == pytest.approx(real.device_bytes, rel=0.05)
    assert expected.host_bytes == pytest.approx(real.host_bytes - real.host.prompt_cache, rel=0.05, abs=0.05 * GIB)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHAPES)
def test_a_preview_agrees_with_the_plan_on_small_and_large_machines(tmp_path, monkeypatch, kind):
    path, planner = SHAPES[kind].write(tmp_path / "m.gguf"), Planner(tmp_path)
    model, files = as_remote(path, planner), ModelFiles.of(path)
    for ram, vram in [(3, 0), (6, 0), (12, 0), (32, 0), (32, 2), (32, 4), (32, 6), (32, 12), (32, 24)]:
        monkeypatch.setattr(hardware, "ram_for_a_model", lambda *_, ram=ram: ram * GIB)
        spec = SPEC if vram else ModelSpec(name="m", gpu_layers=0)
        assert_agree(machine(ram, vram).preview(spec, model).plan, planner.plan(spec, files, vram * GIB or None))


@pytest.mark.slow
def test_a_hybrid_has_its_recurrent_state_and_its_head(tmp_path):
    def add_vocabulary(out):
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("gpt-2")
        out.add_token_list([f"{id:x}" for id in range(256)])
        out.add_token_merges(["1 0"])
        return 256

    path, planner = hybrid.write(tmp_path / "m.gguf", add_vocabulary, hybrid.TINY, mtp=True), Planner(tmp_path)
    expected = machine(32, 6).preview(SPEC, as_remote(path, planner)).plan
    real = planner.plan(SPEC, ModelFiles.of(path), 6 * GIB)
    assert expected.draft.is_head and real.draft.is_head
    assert expected.devices["GPU"].kv == pytest.approx(real.devices["GPU"].kv, rel=0.01)
    assert expected.host.checkpoints == pytest.approx(real.host.checkpoints, rel=0.05)


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["smolvlm-256m", "all-minilm", "ms-marco-minilm"])
def test_the_shipped_figures_are_those_of_the_published_model(tmp_path, name):
    spec = shipped_catalog().models[name]
    files = real_files(spec.hf)
    preview, planner = machine(32, 6).preview(spec, shipped_figures()[spec.hf.lower()]), Planner(tmp_path)
    assert preview.model.weights + preview.model.projector == pytest.approx(files.size, rel=0.001)
    assert preview.model.parameters == planner.describe(files).parameters
    expected, real = preview.plan, planner.plan(spec, files, 6 * GIB)
    assert (expected.options.kind, expected.options.context) == (real.options.kind, real.options.context)
    assert expected.device_bytes == pytest.approx(real.device_bytes, rel=0.05, abs=2**23)


def test_the_entry_s_settings_count():
    qwen = shipped_figures()["unsloth/qwen3.5-4b-mtp-gguf:q4_k_m"]
    usual = machine(16, 6).preview(SPEC, qwen)
    assert usual.download_bytes == qwen.weights + qwen.projector and usual.plan.draft
    assert machine(16, 6).preview(ModelSpec(name="m", projector="none"), qwen).download_bytes == qwen.weights
    assert machine(16, 6).preview(ModelSpec(name="m", gpu_layers=0), qwen).speed < usual.speed / 2
    assert "CUDA1" in machine(16, 6).preview(ModelSpec(name="m", devices=["CUDA1"]), qwen).problem
    too_long = machine(4).preview(ModelSpec(name="m", context=262144), qwen)
    assert (too_long.plan, too_long.speed) == (None, None) and "would fit with `context:" in too_long.problem


def test_the_speed_follows_the_bytes_that_a_token_reads():
    llama = shipped_figures()["bartowski/llama-3.2-3b-instruct-gguf:q4_k_m"]
    coder = shipped_figures()["unsloth/qwen3-coder-30b-a3b-instruct-gguf:q4_k_m"]
    on_cpu = machine(32).preview(SPEC, llama).speed
    assert on_cpu == pytest.approx(0.6 * CPU.bytes / llama.weights, rel=0.05)
    # Nine times the weights, of which a token uses 3B parameters' worth too.
    speeds = [machine(32, vram).preview(SPEC, coder).speed for vram in (0, 6, 12, 24)]
    assert speeds == sorted(speeds) and speeds[0] == pytest.approx(on_cpu, rel=0.2)
    assert machine(8).preview(SPEC, coder).speed is None  # it is read from the disk


def test_any_numbers_in_the_metadata_give_a_preview_or_no_shape():
    rng = random.Random(0)
    llama = shipped_figures()["bartowski/llama-3.2-3b-instruct-gguf:q4_k_m"]
    values = [0, 1, 2, 7, 4096, 2**31 - 1, -1, "x", [], [0], [3, 0], [True, False]]
    previews = 0
    for _ in range(200):
        keys = llama.shape.model_dump() | {key: rng.choice(values) for key in rng.sample(list(Shape.model_fields), 3)}
        metadata = {f"llama.{key}": value for key, value in keys.items()} | {"general.architecture": "llama"}
        if shape := Shape.from_metadata(metadata, llama.parameters):
            preview = machine(16, 6).preview(SPEC, replace(llama, shape=shape))
            assert preview.problem or preview.plan.paged or preview.speed > 0
            previews += 1
    assert previews > 20


def test_the_count_of_tokens_is_read_though_the_vocabulary_is_cut_off():
    def text(value):
        return struct.pack("<Q", len(value)) + value

    model = text(b"tokenizer.ggml.model") + struct.pack("<I", 8) + text(b"gpt2")
    tokens = text(b"tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 151936) + text(b"!")
    assert parse_leading_metadata(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + model + tokens)[TOKEN_COUNT] == 151936
