"""Offloading on a real GPU back end. `make test-vulkan` provides one where there is no GPU."""

from contextlib import closing

import llama_cpp
import numpy as np
import pytest

from benchmarks import generated
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.core.model.spec import ModelSpec
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading import model as model_module
from llamaserve.llama.loading.devices import Listing, drop_duplicate_cards
from llamaserve.llama.loading.model import load
from llamaserve.llama.log import listen
from llamaserve.registry.downloads.companions import beside
from llamaserve.registry.planning.planner import Planner
from llamaserve.scheduler.backend import Span
from tests.support.heads import write_ring
from tests.support.nodes import node
from tests.support.projectors import data_url, noise, write_seeing_model
from tests.support.random_models import write_random_model
from tests.support.server import serve
from tests.support.shapes import Shape

ARCHITECTURES = pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
LAYERS = {"cpu": 0, "part": 2, "whole": "all"}
NEAR_TIE = 0.01  # a GPU rounds logits differently, by up to 0.003
SEEDS = {"llama": 4, "gemma3": 2, "qwen35": 4, "mixture": 1}  # whose replies have no near tie
QUESTION = [{"role": "user", "content": "Tell me something that is longer than the window."}]


def test_a_card_that_two_back_ends_list_counts_once():
    cuda = [Listing(1, 10, b"RTX", b"0000:01:00.0"), Listing(2, 10, b"RTX", b"0000:02:00.0")]
    vulkan = [Listing(3, 20, b"RTX", b"0000:01:00.0"), Listing(4, 20, b"RTX", None), Listing(5, 20, b"Radeon", None)]
    assert drop_duplicate_cards(cuda + vulkan) == [1, 2, 5]
    assert drop_duplicate_cards([Listing(1, 20, b"RTX", None), Listing(2, 20, b"RTX", None)]) == [1, 2]


@pytest.mark.gpu
@ARCHITECTURES
def test_a_model_gives_the_cpu_s_greedy_reply_wholly_and_partly_offloaded(tmp_path, architecture):
    path = write_random_model(tmp_path / "model.gguf", architecture, context=512, seed=SEEDS[architecture])
    with serve(tmp_path, {name: {"path": path, "gpu_layers": layers} for name, layers in LAYERS.items()}) as server:
        options = {"messages": QUESTION, "temperature": 0, "max_tokens": 16, "top_logprobs": 2}
        replies = [server.openai.chat.completions.create(model=name, **options) for name in LAYERS]
        assert "Models can use" in server.log()
    cpu, part, whole = ([token.bytes for token in reply.choices[0].logprobs.content] for reply in replies)
    pairs = [token.top_logprobs for token in replies[0].choices[0].logprobs.content]
    assert len(cpu) == 16 and min(best.logprob - second.logprob for best, second in pairs) > NEAR_TIE
    assert cpu == part == whole
    assert not any(reply.model_extra.get("warnings") for reply in replies)


def assert_device_bytes_as_planned(plan):
    with closing(load(plan.options, threads=1)) as loaded:
        real = sum(loaded.report.device_buffers.values())
    print(f"planned {plan.device_bytes}, real {real}")
    assert real
    assert plan.device_bytes == pytest.approx(real, rel=0.1)


@pytest.mark.gpu
@ARCHITECTURES
@pytest.mark.parametrize("layers", [2, "all"])
def test_planned_device_bytes_are_the_engine_s_buffers(tmp_path, architecture, layers):
    files = ModelFiles.of(write_random_model(tmp_path / "model.gguf", architecture))
    assert_device_bytes_as_planned(Planner(tmp_path).plan(ModelSpec(name="m", gpu_layers=layers), files))


@pytest.mark.gpu
def test_experts_on_the_cpu_are_planned_with_their_large_batch(tmp_path):
    files = ModelFiles.of(Shape(4, 256, 4, 2, 64, 512, 512, 4096, experts=256).write(tmp_path / "mixture.gguf"))
    plan = Planner(tmp_path).plan(ModelSpec(name="m", gpu_memory=220 * 2**20), files)
    assert plan.options.cpu_experts
    assert plan.options.batch == (512 if plan.in_ram else 2048)
    assert_device_bytes_as_planned(plan)


@pytest.mark.gpu
@ARCHITECTURES
def test_a_picture_gives_the_cpu_s_logprobs_with_the_projector_offloaded(tmp_path, architecture):
    path = write_seeing_model(tmp_path, architecture)
    plan = Planner(tmp_path).plan(ModelSpec(name="m"), ModelFiles.of(path, beside("projector", path)))
    assert plan.projector.device in plan.devices
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(noise(1))}]}]
    with serve(tmp_path, {"cpu": {"path": path, "gpu_layers": 0}, "gpu": path}) as server:
        options = {"messages": messages, "max_tokens": 1, "top_logprobs": 5, "logit_bias": {"97": 100}}
        replies = [server.openai.chat.completions.create(model=name, **options) for name in ("cpu", "gpu")]
    cpu, gpu = ([top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs] for reply in replies)
    assert gpu == pytest.approx(cpu, abs=0.03)


@pytest.mark.gpu
def test_an_offloaded_head_and_its_undo_state_change_no_reply(tmp_path):
    path = write_ring(tmp_path / "ring.gguf", noise=0)
    models = {
        "plain": {"path": path, "gpu_layers": 0, "speculation": "off"},
        "head": {"path": path, "speculation": "always"},
    }
    with serve(tmp_path, models) as server:
        options = {"prompt": "a", "temperature": 0, "max_tokens": 48, "extra_body": {"ignore_eos": True}}
        plain, head = (server.openai.completions.create(model=name, **options) for name in models)
    assert head.choices[0].text == plain.choices[0].text
    assert head.usage.completion_tokens_details.accepted_prediction_tokens > 30


@pytest.mark.gpu
def test_a_mixture_gives_the_cpu_s_greedy_reply_with_the_expert_cache_on(tmp_path):
    path = write_random_model(tmp_path / "model.gguf", "llama", context=512, seed=SEEDS["mixture"], experts=8)
    cache = path.stat().st_size // 3  # it holds too few for the whole reply, so experts are replaced
    models = {"cpu": {"path": path, "gpu_layers": 0}, "cached": {"path": path, "expert_cache": cache}}
    with serve(tmp_path, models) as server:
        options = {"messages": QUESTION, "temperature": 0, "max_tokens": 16, "top_logprobs": 2}
        cpu, cached = (server.openai.chat.completions.create(model=name, **options).choices[0] for name in models)
    pairs = [token.top_logprobs for token in cpu.logprobs.content]
    assert len(pairs) == 16 and min(best.logprob - second.logprob for best, second in pairs) > NEAR_TIE
    assert [token.bytes for token in cached.logprobs.content] == [token.bytes for token in cpu.logprobs.content]

    plan = Planner(tmp_path).plan(ModelSpec(name="m", expert_cache=cache), ModelFiles.of(path))
    with listen() as log, closing(load(plan.options, threads=1)) as loaded:
        LlamaBackend(loaded).decode([Span(0, 0, [1], 1)])
    assert log.find(r"llama_moe_cache: .*hits = \d+, misses = [1-9]")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "n_placements"), [("dense", 2), ("mixture", 3)])
def test_each_placement_takes_its_planned_bytes_and_computes_the_same(tmp_path, kind, n_placements):
    files, planner = ModelFiles.of(generated.find_or_write(tmp_path, kind, small=True)), Planner(tmp_path)
    spec = ModelSpec(name="m", context=512, kv_cache="f16")
    spec = spec.model_copy(update={"gpu_memory": planner.plan(spec, files).device_bytes - files.size // 3})
    plans = planner.placements(spec, planner.plan(spec, files))
    assert len(plans) == (1 if plans[0].in_ram else n_placements)
    logits = []
    for plan in plans:
        assert_device_bytes_as_planned(plan)
        with closing(load(plan.options, threads=1)) as loaded:
            backend = LlamaBackend(loaded)
            backend.decode([Span(0, 0, [1], 1)])
            logits.append(backend.logits(0) / np.linalg.norm(backend.logits(0)))
    assert all(each @ logits[0] > 0.98 for each in logits)


@pytest.mark.parametrize(
    ("keys", "is_mapped"), [({"repack": False}, True), ({"pin_experts": True}, False)], ids=["paged", "pinned"]
)
def test_paged_weights_are_always_mapped_and_pinned_ones_never(tmp_path, monkeypatch, keys, is_mapped):
    """The engine's own choice would map nothing beside an integrated GPU, and everything beside a card."""
    modes, load_file = [], llama_cpp.llama_model_load_from_file
    monkeypatch.setattr(model_module, "has_huge_pages", lambda: False)
    monkeypatch.setattr(
        llama_cpp, "llama_model_load_from_file", lambda *each: modes.append(each[1].load_mode) or load_file(*each)
    )
    files = ModelFiles.of(write_random_model(tmp_path / "model.gguf", "llama"))
    with listen() as log, closing(load(LoadOptions(files=files, context=256, **keys), threads=1)):
        assert bool(log.find("load_tensors: +CPU_Mapped model buffer")) == is_mapped
    assert llama_cpp.LLAMA_LOAD_MODE_AUTO not in modes


@pytest.mark.gpu
def test_a_picture_that_the_cpu_encodes_for_a_model_on_the_gpu_gets_a_warning(tmp_path):
    model = {"path": write_seeing_model(tmp_path, "llama"), "gpu_memory": "200MiB"}
    with serve(tmp_path, {"m": model}) as server:
        text, picture = (
            server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": each}], max_tokens=1)
            for each in ("Hello", [{"type": "image_url", "image_url": data_url(noise(1))}])
        )
    assert ["projector_on_cpu" in str(reply.model_extra.get("warnings")) for reply in (text, picture)] == [False, True]


@pytest.mark.slow
def test_a_model_on_two_devices_pays_for_no_pipeline(tmp_path):
    files = ModelFiles.of(write_random_model(tmp_path / "model.gguf", "llama"))
    with node() as first, node() as second, listen() as log:
        options = LoadOptions(files=files, context=256, gpu_layers=3, split=(1, 2), rpc=(first.address, second.address))
        load(options, threads=1).close()
    assert [line[1] for line in log.find(r"sched_reserve: .*sched copies = (\d+)")] == ["1"]
