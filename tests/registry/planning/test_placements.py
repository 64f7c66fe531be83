"""Choosing among cards and placements. The models and their sizes are real; the cards and their speeds are not."""

import pytest

from llamaserve.core import wire
from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.files import ModelFiles
from llamaserve.core.machine.gpus import Gpu
from llamaserve.core.model.memory_profile import Device, MeasuredPlan
from llamaserve.core.model.spec import ModelSpec
from llamaserve.core.model.timing import Timing
from llamaserve.registry.child import ChildLimiter
from llamaserve.registry.planning import hardware
from llamaserve.registry.planning import planner as planner_module
from llamaserve.registry.planning.planner import Planner
from llamaserve.registry.pool import loader as loader_module
from llamaserve.registry.pool.carry_over import CarryOvers
from llamaserve.registry.pool.loader import Loader
from llamaserve.registry.pool.worker_process import WorkerProcess
from tests.support.shapes import Shape

pytestmark = pytest.mark.anyio

MIB, GIB = 2**20, 2**30
SPEC = ModelSpec(name="m", context=2048)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A mixture of about 700 MiB."""
    return ModelFiles.of(Shape(8, 256, 4, 2, 64, 512, 512, 4096, experts=384).write(tmp_path_factory.mktemp("m") / "m"))


@pytest.fixture
def cards(monkeypatch):
    def have(*sizes):
        devices = [Device(f"CUDA{index}", "a card", size * MIB, size * MIB) for index, size in enumerate(sizes)]
        monkeypatch.setattr(planner_module, "find_devices", lambda _: devices)

    monkeypatch.setattr(Planner, "_measure_plan", lambda *_: MeasuredPlan({}, 0, ()))
    monkeypatch.setattr(hardware, "measure_ram", lambda: hardware.Ram(16 * GIB, 16 * GIB))
    return have


@pytest.fixture
def start(tmp_path, files, monkeypatch):
    """Starts a model as a new server would, and returns what its worker is told."""

    async def start_worker(name, load, on_progress):
        return type("Worker", (), {"loaded": wire.Loaded({}, 0), "on_exit": lambda call: call(), "told": load})

    async def start(spec=SPEC):
        loader = Loader(None, Planner(tmp_path), wire.Resources(), ChildLimiter(), CarryOvers(tmp_path))
        return (await loader.start(spec, await loader.plan(spec, files, (), ()), print)).worker.told

    monkeypatch.setattr(WorkerProcess, "start", start_worker)
    return start


@pytest.fixture
def speeds(monkeypatch):
    """Each placement's reply speed, or None for one that fails. `timed` lists the runs."""

    class Speeds(dict):
        timed = ()

    def time_load(name, options, threads):
        speeds.timed += (name,)
        return Timing(name, 1000, speeds[name]) if speeds[name] else Timing(name, error="It died.")

    speeds = Speeds()
    monkeypatch.setattr(planner_module, "time_load", time_load)
    return speeds


def test_a_model_that_fits_one_card_stays_on_the_roomiest(tmp_path, files, cards):
    planner = Planner(tmp_path)
    cards(2000, 4000, 600)
    assert planner.plan(SPEC, files).options.split == (0, 9, 0)
    cards(600, 600)
    made = planner.plan(SPEC, files)
    assert (list(made.devices), made.reduced) == (["CUDA0", "CUDA1"], False)


def test_devices_names_the_cards_that_may_be_used_and_a_wrong_name_gets_the_right_ones(tmp_path, files, cards):
    planner = Planner(tmp_path)
    cards(600, 4000)
    made = planner.plan(SPEC.model_copy(update={"devices": ("cuda0",)}), files)
    assert (list(made.devices), made.reduced) == (["CUDA0"], True)
    with pytest.raises(ModelUnavailable, match=r"Vulkan0 in `devices`, but the engine sees CUDA0 \(a card\) and CUDA1"):
        planner.plan(SPEC.model_copy(update={"devices": ("Vulkan0",)}), files)


@pytest.mark.parametrize(
    ("pinned", "cached", "chosen"),
    [(24, 30, "expert cache"), (24, 15, "pinned experts"), (21, 21, "plain"), (None, None, "plain")],
)
async def test_another_placement_is_used_only_if_it_times_clearly_faster_and_is_timed_once(
    start, cards, speeds, pinned, cached, chosen
):
    cards(600)
    speeds |= {"plain": 20, "pinned experts": pinned, "expert cache": cached}
    first, second = (await start()).plan, (await start()).plan
    assert (first.placement, speeds.timed) == (chosen, tuple(speeds))
    assert (second.options, second.timings) == (first.options, first.timings)
    assert bool(first.options.expert_cache) == (chosen == "expert cache")
    assert (await start(SPEC.model_copy(update={"expert_cache": "off"}))).plan.placement == "plain"
    assert speeds.timed == tuple(speeds)


async def test_a_model_that_fits_is_not_timed_and_a_failure_of_the_plain_plan_decides_nothing(start, cards, speeds):
    cards(4000)
    await start()
    assert not speeds.timed
    cards(600)
    speeds["plain"] = None
    assert [(await start()).plan.timings for _ in range(2)] == [(), ()]
    assert speeds.timed == ("plain", "plain")


@pytest.mark.parametrize(("capability", "seconds"), [((8, 9), 120), ((12, 0), 900)])
async def test_a_card_whose_driver_compiles_the_kernels_gets_the_time(start, cards, monkeypatch, capability, seconds):
    cards(4000)
    monkeypatch.setattr(loader_module, "find_gpus", lambda: [Gpu("card", "NVIDIA", "cuda", (13, 0), capability)])
    assert (await start()).resources.warm_up_seconds == seconds
