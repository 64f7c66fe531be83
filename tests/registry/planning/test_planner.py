from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from llamaserve.core.errors import BadModelFile, DoesNotFit, EngineBroken
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.gpus import Gpu
from llamaserve.core.machine.kernels import find_library, workspace_bytes
from llamaserve.core.model.spec import ModelSpec
from llamaserve.llama.backend import LlamaBackend
from llamaserve.llama.loading.model import load
from llamaserve.llama.log import listen
from llamaserve.registry import probe
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning import planner as planner_module
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.tiny_model import write_tiny_model
from llamaserve.scheduler.backend import Span
from scripts.published_models import real_model
from tests.support.engines import engine_on_path
from tests.support.metadata import with_metadata
from tests.support.nodes import node
from tests.support.random_models import write_random_model
from tests.support.scripts import chatml
from tests.support.shapes import Shape

pytestmark = pytest.mark.slow

MIB = 2**20
SPEC = ModelSpec(name="m")


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return Planner(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    chatml("Hi", context=32768).write(path := tmp_path_factory.mktemp("models") / "puppet.gguf")
    return ModelFiles.of(path)


@pytest.fixture(scope="module")
def address():
    with node() as running:
        yield running.address


@pytest.fixture
def children(monkeypatch):
    started, run = [], planner_module.run_in_child
    monkeypatch.setattr(probe, "gpu_backends", list)
    monkeypatch.setattr(planner_module, "gpu_backends", list)
    monkeypatch.setattr(
        planner_module, "run_in_child", lambda *args, **keywords: started.append(args) or run(*args, **keywords)
    )
    return started


def assert_as_planned(plan):
    with closing(load(plan.options)) as loaded:
        assert plan.host_bytes - plan.host.taken_with_use == pytest.approx(loaded.report.host_bytes, rel=0.05)
        planned = {name: footprint.total for name, footprint in plan.devices.items()}
        assert planned == pytest.approx(loaded.report.device_buffers, rel=0.05)
        assert not loaded.report.notices


@pytest.mark.real_model
@pytest.mark.parametrize("gpu_layers", [0, 16])
@pytest.mark.parametrize("kv_cache", ["f16", "q8_0"])
@pytest.mark.parametrize("context", [1024, 4096, 8192])
def test_planned_bytes_are_what_the_engine_allocates(planner, request, context, kv_cache, gpu_layers):
    rpc = [request.getfixturevalue("address")] if gpu_layers else []
    spec = ModelSpec(name="m", context=context, kv_cache=kv_cache, gpu_layers=gpu_layers, rpc=rpc)
    assert_as_planned(planner.plan(spec, ModelFiles.of(real_model("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0"))))


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_sliding_window_and_hybrid_models_are_sized_by_the_engine(planner, tmp_path, address, architecture):
    path = write_random_model(tmp_path / "model.gguf", architecture)
    for keys in ({"context": 512}, {"context": 65536}, {"context": 4096, "gpu_layers": 3, "rpc": [address]}):
        assert_as_planned(
            planner.plan(ModelSpec(name="m", parallel=8, **{"gpu_layers": 0} | keys), ModelFiles.of(path))
        )


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_the_plan_has_room_for_every_checkpoint(planner, tmp_path, architecture):
    files = ModelFiles.of(write_random_model(tmp_path / "model.gguf", architecture))
    plan = planner.plan(ModelSpec(name="m", parallel=8, gpu_layers=0), files)
    with closing(load(plan.options, threads=1)) as loaded:
        backend = LlamaBackend(loaded)
        backend.decode([Span(0, 0, [1] * 500, 1)])
        real = (
            backend.state_size(0, partial=True) * 8 * (plan.checkpoints + (not backend.max_rollback))
        )  # and a draft's
    assert plan.host.checkpoints == pytest.approx(real, rel=0.05)


def test_a_model_whose_weights_are_paged_runs_from_its_file(planner, tmp_path, children, monkeypatch):
    files = ModelFiles.of(write_tiny_model(tmp_path / "tiny.gguf"))
    spec = ModelSpec(name="m", context=512)
    host = planner.plan(spec, files).host
    ram = host.total - host.prompt_cache + hardware.WORKER_BYTES - 1000
    monkeypatch.setattr(hardware, "measure_ram", lambda: hardware.Ram(ram, 2**30))
    plan = planner.plan(spec, files)
    with listen() as log, closing(load(plan.options, threads=1)):
        assert {found[1] for found in log.find(r"\w+: +(\S+) model buffer")} == {"CPU_Mapped"}
    assert (plan.paged, planner.smaller(spec, plan)) == (1000, None)


def test_experts_stay_on_the_cpu_when_the_device_is_small(planner, tmp_path, address):
    path = Shape(4, 256, 4, 2, 64, 256, 512, 1024, experts=64).write(tmp_path / "mixture.gguf")
    plan = planner.plan(ModelSpec(name="m", rpc=[address], gpu_memory=30 * MIB), ModelFiles.of(path))
    assert plan.options.gpu_layers == 5
    assert 0 < plan.options.cpu_experts < 4
    assert plan.device_bytes <= 30 * MIB
    assert_as_planned(plan)


def test_a_first_plan_costs_one_child_and_later_ones_none(tmp_path, puppet, children):
    first = Planner(tmp_path)
    with ThreadPoolExecutor() as threads:
        asked = threads.submit(first.describe, puppet), threads.submit(first.plan, SPEC, puppet)
    answers = tuple(question.result() for question in asked)
    again = Planner(tmp_path)
    assert (again.describe(puppet), again.plan(SPEC, puppet)) == answers
    assert not again.describe(puppet).sampling.model_fields_set
    assert len(children) == 1


def test_a_changed_file_or_a_damaged_cache_is_read_again(tmp_path):
    path = tmp_path / "model.gguf"
    for context in (1024, 2048):
        chatml("Hi", context=context).write(path)
        assert Planner(tmp_path).describe(ModelFiles.of(path)).trained_context == context
    for kept in tmp_path.rglob("*.json"):
        kept.write_text('{"info": ')
    assert Planner(tmp_path).describe(ModelFiles.of(path)).trained_context == 2048


def test_a_file_that_aborts_the_engine_is_named(planner, tmp_path):
    with with_metadata({"llama.rope.scaling.type": "novel"}):
        chatml("Hi").write(path := tmp_path / "odd.gguf")
    with pytest.raises(BadModelFile, match=r"(?s)odd\.gguf is corrupt.*rope_scaling_type"):
        planner.describe(ModelFiles.of(path))


def test_smaller_plans_shrink_until_nothing_is_left_and_spare_written_values(planner, puppet, children):
    spec = ModelSpec(name="m", attention="engine")  # our kernels' scratch memory would be most of so small a plan
    plan, contexts = planner.plan(spec, puppet), []
    while plan:
        contexts.append(plan.options.context)
        plan = planner.smaller(spec, plan)
    assert len(contexts) > 3
    assert contexts == sorted(set(contexts), reverse=True)
    written = ModelSpec(name="m", context=4096)
    assert planner.smaller(written, planner.plan(written, puppet)) is None


def test_memory_of_models_that_would_be_unloaded_counts_as_free(planner, puppet, children, monkeypatch):
    whole = planner.plan(SPEC, puppet)
    monkeypatch.setattr(hardware, "measure_ram", lambda: hardware.Ram(hardware.WORKER_BYTES, 2**30))
    with pytest.raises(DoesNotFit):
        planner.plan(SPEC, puppet, loaded=[whole])
    assert planner.plan(SPEC, puppet, unloading=[whole]).options == whole.options


def test_an_imagined_card_is_planned_whatever_this_machines_ram(planner, puppet, monkeypatch):
    monkeypatch.setattr(hardware, "measure_ram", lambda: hardware.Ram(hardware.WORKER_BYTES, 2**30))
    plan = planner.plan(SPEC, puppet, vram=1024 * MIB)
    assert (plan.options.gpu_layers, [notice.code for notice in plan.notices]) == (2, ["ram_short"])


@pytest.mark.parametrize(
    ("gpus", "words"), [([], "built without GPU support"), ([Gpu("A", "NVIDIA", "cuda")], "engine install")]
)
def test_layers_asked_of_an_engine_without_a_gpu_say_what_it_lacks(planner, puppet, children, monkeypatch, gpus, words):
    monkeypatch.setattr(planner_module, "find_gpus", lambda: gpus)
    plan = planner.plan(ModelSpec(name="m", gpu_layers="all"), puppet)
    assert plan.options.gpu_layers == 0
    assert words in plan.notices[0].message


REWORDED_LOG = """
_log_set = llama_log_set
def llama_log_set(callback, data):
    global _reworded
    _reworded = llama_log_callback(lambda level, text, data: callback(level, text.replace({old!r}, {new!r}), data))
    _log_set(_reworded, data)
"""


def use_engine(monkeypatch, folder, last_lines):
    for name, value in engine_on_path(folder, last_lines).items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("architecture", "old", "new", "what"),
    [
        ("llama", b": size = ", b": total = ", "the KV cache"),
        ("llama", b": dev = ", b": device = ", "the KV cache"),
        ("llama", b" cells, ", b" tokens, ", "the KV cache"),
        ("qwen35", b"llama_kv_cache: size", b"llama_kv_cache: total", "the KV cache"),
        ("qwen35", b"recurrent: size", b"recurrent: total", "the KV cache"),
        ("qwen35", b"recurrent, layer", b"recurrent, block", "the KV cache"),
        ("llama", b"compute buffer", b"graph buffer", "its compute buffer"),
        ("llama", b"output buffer", b"logits buffer", "its output buffer"),
    ],
)
def test_a_changed_log_line_is_an_error_and_is_not_remembered(tmp_path, monkeypatch, architecture, old, new, what):
    files = ModelFiles.of(write_random_model(tmp_path / "model.gguf", architecture))
    use_engine(monkeypatch, tmp_path / "engine", REWORDED_LOG.format(old=old, new=new))
    with pytest.raises(EngineBroken, match=f"does not give the size of {what}.*engine install"):
        Planner(tmp_path / "cache").plan(SPEC, files)
    assert not list(tmp_path.glob("cache/**/*.json"))


def test_another_version_of_the_engine_is_refused(tmp_path, puppet, monkeypatch):
    use_engine(monkeypatch, tmp_path / "engine", "__version__ = '0.2.90'")
    with pytest.raises(EngineBroken, match=r"(?s)0\.2\.90, and llamaserve needs version \d.*engine install"):
        Planner(tmp_path / "cache").plan(SPEC, puppet)


@pytest.mark.parametrize(
    ("wanted", "spare", "size", "codes"),
    [(None, 40, 10, []), (0, 40, 0, []), (30 * MIB, 40, 30, []), (50 * MIB, 40, 40, ["memory_short"])],
)
def test_the_prompt_cache_takes_only_spare_ram(tmp_path, puppet, children, monkeypatch, wanted, spare, size, codes):
    spec = ModelSpec(name="m", gpu_layers=0)
    bare = Planner(tmp_path, ram_cache=0).plan(spec, puppet)
    free = hardware.WORKER_BYTES + bare.host_bytes + spare * MIB
    monkeypatch.setattr(hardware, "measure_ram", lambda: hardware.Ram(free, 2**32))
    plan = Planner(tmp_path, ram_cache=wanted).plan(spec, puppet)
    assert (plan.options, plan.host_bytes) == (bare.options, bare.host_bytes + size * MIB)
    assert [notice.code for notice in plan.notices] == codes
    left = hardware.ram_for_a_model(hardware.Ram(hardware.WORKER_BYTES + 100 * MIB, 2**32), loaded=[plan])
    assert left == (100 - size) * MIB


def test_adapters_are_counted_where_their_layers_are(planner, puppet, tmp_path):
    (tmp_path / "adapter.gguf").write_bytes(bytes(3 * MIB))
    adapted = replace(puppet, adapters=(ModelFiles.of(tmp_path / "adapter.gguf"),))
    on_cpu = ModelSpec(name="m", gpu_layers=0)
    assert planner.plan(on_cpu, adapted).host.adapters == 3 * MIB
    plain, with_adapter = (planner.plan(SPEC, files, vram=1024 * MIB) for files in (puppet, adapted))
    assert (with_adapter.device_bytes, with_adapter.host.adapters) == (plain.device_bytes + 3 * MIB, 0)
    tight = ModelSpec(name="m", gpu_memory=plain.device_bytes)
    assert planner.plan(tight, adapted, vram=1024 * MIB).options.context < plain.options.context


def test_our_kernels_are_planned_only_for_layers_on_the_cpu(planner, puppet):
    ours, theirs = (
        planner.plan(ModelSpec(name="m", gpu_layers=0, attention=key), puppet) for key in ("auto", "engine")
    )
    assert (ours.options.kernels, theirs.options.kernels) == (find_library(), None)
    assert ours.host.compute - theirs.host.compute == workspace_bytes()
    assert planner.plan(ModelSpec(name="m", gpu_layers=1), puppet, 2**33).options.kernels == find_library()
    offloaded = [planner.plan(ModelSpec(name="m", attention=key), puppet, 2**33) for key in ("auto", "engine")]
    assert offloaded[0].options == offloaded[1].options and offloaded[0].host.compute == offloaded[1].host.compute
