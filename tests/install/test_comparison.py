"""Choosing an engine by timing it. The commands and pip are real; the GPUs are imagined, but for the last test's."""

import json
import os

import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.engine import backend_in_use
from llamaserve.core.model.plan import LoadOptions
from llamaserve.registry.timing import time_load
from llamaserve.registry.tiny_model import write_tiny_model
from tests.support import engines
from tests.support.engines import nvidia_driver

pytestmark = pytest.mark.installs

SLOW, FAST = (150, 5), (300, 12)
GTX_1660 = [("NVIDIA GeForce GTX 1660 Ti", "7.5")]


@pytest.fixture
def machine(tmp_path):
    with engines.machine(tmp_path) as made:
        made.publish("cpu")
        nvidia_driver(made.programs, cuda="10.0")  # a GPU for which there is only Vulkan
        yield made


@pytest.mark.parametrize(
    ("speeds", "kept"), [(SLOW, "cpu"), (FAST, "vulkan"), ("__import__('os').abort()", "cpu")], ids=str
)
def test_a_gpu_is_timed_against_the_cpu_once_and_the_faster_stays(machine, speeds, kept):
    machine.publish_with_gpu("vulkan", "vulkan", speeds)
    machine.set_up()
    assert (machine.engine(), machine.set_up()) == (kept, "")
    shown = machine.python("-m", "llamaserve", "engine")
    assert "cpu: prompts at 100.0 and replies at 10.0 tokens a second" in shown
    assert "vulkan: " in shown and "is not used" not in shown


def test_a_slow_engine_that_the_user_chose_stays_and_the_faster_is_named(machine):
    machine.publish_with_gpu("vulkan", "vulkan", SLOW)
    machine.install("vulkan")
    assert (machine.engine(), machine.set_up()) == ("vulkan", "")
    assert machine.status()["better"].endswith("engine install cpu")


def test_a_gpu_engine_that_an_earlier_release_chose_is_timed_at_the_next_start(machine):
    machine.publish_with_gpu("vulkan", "vulkan", SLOW)
    machine.install("vulkan")
    (path,) = machine.folder.glob("venv/**/llamaserve-engine.json")
    old = {key: json.loads(path.read_bytes())[key] for key in ("origin", "own_flags", "processor", "gpus")}
    path.write_text(json.dumps(old | {"version": 1, "chosen": None}))
    machine.set_up()
    assert machine.engine() == "cpu"


@pytest.mark.parametrize(("cuda", "vulkan", "kept"), [(SLOW, FAST, "vulkan"), (FAST, SLOW, "cu124")], ids=str)
def test_on_a_card_without_tensor_cores_cuda_is_timed_against_vulkan(machine, cuda, vulkan, kept):
    nvidia_driver(machine.programs, cards=GTX_1660)
    machine.publish_with_gpu("cu124", "cuda", cuda)
    machine.publish_with_gpu("vulkan", "vulkan", vulkan)
    machine.set_up()
    status = machine.status()
    assert (machine.engine(), machine.set_up(), status["better"]) == (kept, "", None)
    assert [(each["prompt"], each["reply"]) for each in status["timings"]] == [cuda, vulkan]


def test_a_real_run_gives_both_speeds_and_one_that_fails_gives_its_cause(tmp_path):
    options = LoadOptions(files=ModelFiles.of(write_tiny_model(tmp_path / "tiny.gguf")), context=512)
    timing = time_load("cpu", options, threads=1)
    assert timing.error is None and timing.prompt > 0 and timing.reply > 0
    broken = engines.engine_on_path(tmp_path / "engine", engines.ILLEGAL_INSTRUCTION)
    assert "illegal instruction" in time_load("cpu", options, environment=os.environ | broken).error


@pytest.mark.gpu
def test_the_timing_chooses_the_cpu_over_a_software_device(machine):
    if backend_in_use() != "vulkan":
        pytest.skip("only the Vulkan engine is timed against the CPU")
    machine.publish("vulkan")
    without_vulkan = "import os; os.environ['GGML_VK_VISIBLE_DEVICES'] = ''"
    machine.publish("cpu", without_vulkan)
    printed = machine.set_up()
    print(printed)
    gpu, cpu = machine.status()["timings"]
    assert (gpu["error"], cpu["error"]) == (None, None)
    if "llvmpipe" in printed:
        assert machine.engine() == "cpu"
