"""Plans for described machines. The models' sizes are the engine's, and the memory is as systems report it."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from llamaserve.core.errors import DoesNotFit
from llamaserve.core.files import ModelFiles
from llamaserve.core.model.memory_profile import Device
from llamaserve.core.model.spec import ModelSpec
from llamaserve.llama.loading.dry_load import profile
from llamaserve.registry.planning.fitter import Fitter
from llamaserve.registry.planning.hardware import Ram, adjust_free_memory, limits_for_devices, ram_for_a_model
from tests.support.shapes import PUBLISHED, Shape

GIB = 2**30
SMALL, MEDIUM, LARGE, MIXTURE = PUBLISHED
SHAPES = PUBLISHED | {
    "4B": Shape(36, 2560, 32, 8, 128, 9728, 32000, 32768, tied=True),
    "20B mixture": Shape(24, 2816, 64, 8, 64, 2816, 32000, 131072, experts=32),
    "4B window": Shape(34, 2560, 8, 4, 256, 10240, 32000, 131072, tied=True, window=1024),
}


@dataclass(frozen=True)
class Machine:
    ram: Ram
    devices: tuple[Device, ...] = ()


def described(free, total, *devices, is_mac=False):
    return Machine(Ram(int(free * GIB), total * GIB, is_mac), devices)


def mac(free, total):
    """Metal offers two thirds of the RAM, whatever other processes hold."""
    return described(free, total, Device("MTL0", "", total * GIB * 2 // 3, total * GIB * 2 // 3, True), is_mac=True)


LAPTOP = described(10, 16, Device("CUDA0", "", int(5.5 * GIB), 6 * GIB))
MAC_8, MAC_16 = mac(1.5, 8), mac(4, 16)
INTEGRATED = described(4, 16, Device("Vulkan0", "", 8 * GIB, 8 * GIB, True))
DESKTOP = described(10, 16)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    profiles = {name: profile(ModelFiles.of(shape.write(folder / f"{name}.gguf")), 4) for name, shape in SHAPES.items()}

    def on(machine, name, loaded=(), unloading=(), placement="plain", **keys):
        devices = [adjust_free_memory(device, loaded, unloading) for device in machine.devices]
        limits = limits_for_devices(devices, None, ram_for_a_model(machine.ram, loaded, unloading))
        spec = ModelSpec(name=name, **keys)
        return Fitter(spec, ModelFiles.of(Path(name)), profiles[name], limits, placement=placement).plan()

    return on


def codes(plan):
    return [notice.code for notice in plan.notices]


@pytest.mark.parametrize("machine", [LAPTOP, MAC_8, MAC_16, INTEGRATED, DESKTOP])
@pytest.mark.parametrize("name", SHAPES)
def test_every_model_runs_on_every_machine_and_a_slow_one_says_so(plan, machine, name):
    made = plan(machine, name)
    assert made.ram_bytes <= ram_for_a_model(machine.ram)
    assert made.options.context >= 4096
    assert bool(made.paged) == ("ram_short" in codes(made)) == (not made.options.repack)


@pytest.mark.parametrize(("machine", "name"), [(LAPTOP, "4B"), (MAC_8, "4B"), (MAC_16, MEDIUM), (INTEGRATED, SMALL)])
def test_a_model_that_suits_the_machine_is_wholly_on_its_gpu(plan, machine, name):
    made = plan(machine, name)
    assert (made.options.gpu_layers, made.paged) == (made.layers, 0)
    assert made.options.context >= 8192


def test_weights_that_free_ram_cannot_hold_are_paged_but_a_context_cannot_be(plan):
    made = plan(DESKTOP, "20B mixture")
    assert 0 < made.paged < 3 * GIB
    assert made.reduced
    assert not plan(replace(DESKTOP, ram=Ram(14 * GIB, 16 * GIB)), "20B mixture").paged
    with pytest.raises(DoesNotFit, match="context: "):
        plan(DESKTOP, MEDIUM, context=131072)


def test_an_integrated_gpu_takes_only_the_layers_that_the_ram_can_keep(plan):
    made = plan(INTEGRATED, MEDIUM)
    assert 0 < made.options.gpu_layers < made.layers


@pytest.mark.parametrize("machine", [MAC_16, described(8, 16, *INTEGRATED.devices)])
def test_unloading_a_model_returns_its_unified_memory(plan, machine):
    first = plan(machine, MEDIUM)
    full = replace(machine, ram=replace(machine.ram, free=max(machine.ram.free - first.ram_bytes, 0)))
    assert plan(full, MEDIUM, unloading=[first]) == first
    assert plan(full, MEDIUM, loaded=[first]).reduced


def test_our_other_workers_count_against_a_device_once_whether_or_not_it_reports_them(plan):
    first, (card,) = plan(LAPTOP, SMALL), LAPTOP.devices
    assert adjust_free_memory(card, [first], []).free == card.total - first.device_bytes
    honest = replace(card, free=card.free - first.device_bytes)
    assert adjust_free_memory(honest, [first], []) == honest


def test_experts_on_the_cpu_get_a_large_batch_where_they_cross_a_bus(plan):
    assert [plan(LAPTOP, name).options.batch for name in (MIXTURE, MEDIUM)] == [2048, 512]
    on_mac = plan(MAC_16, MIXTURE).options
    assert on_mac.cpu_experts
    assert on_mac.batch == 512


def test_checkpoints_are_planned_and_give_way_before_the_weights_do(plan):
    roomy = plan(DESKTOP, "4B window")
    assert (roomy.checkpoints, roomy.reduced) == (4, False)
    assert roomy.host.checkpoints > GIB
    tight = plan(described(4.5, 8), "4B window")
    assert (tight.checkpoints < 4, tight.paged) == (True, 0)
    assert "checkpoints" in tight.notices[0].message
    assert plan(DESKTOP, "4B").host.checkpoints == 0


@pytest.mark.parametrize("name", [MIXTURE, "20B mixture"])
def test_an_expert_cache_takes_the_room_of_the_experts_that_were_on_the_card(plan, name):
    machine = replace(LAPTOP, ram=Ram(30 * GIB, 32 * GIB))
    plain, cached = plan(machine, name), plan(machine, name, placement="expert cache")
    assert (plain.options.expert_cache, plain.options.pin_experts, cached.options.pin_experts) == (0, False, True)
    assert cached.options.cpu_experts == cached.layers - 1 > plain.options.cpu_experts
    assert cached.options.expert_cache == cached.host.weights - plain.host.weights > GIB
    assert cached.device_bytes == pytest.approx(plain.device_bytes, abs=100)
    assert cached.options.context == plain.options.context


@pytest.mark.parametrize("placement", ["pinned experts", "expert cache"])
def test_experts_are_neither_pinned_nor_cached_where_ram_is_short_or_shared_or_the_entry_says_off(plan, placement):
    roomy = replace(LAPTOP, ram=Ram(30 * GIB, 32 * GIB))
    assert plan(roomy, MIXTURE, placement=placement).placement == placement
    for machine, keys in (LAPTOP, {}), (MAC_16, {}), (roomy, {"expert_cache": "off"}):
        assert plan(machine, MIXTURE, placement=placement, **keys) == plan(machine, MIXTURE, **keys)


def test_a_written_expert_cache_is_kept_or_refused_or_said_to_have_no_effect(plan):
    machine = replace(LAPTOP, ram=Ram(30 * GIB, 32 * GIB))
    made = plan(machine, MIXTURE, expert_cache=2 * GIB)
    assert (made.options.expert_cache, made.options.cpu_experts, made.options.gpu_layers) == (2 * GIB, 48, 49)
    assert 2 * GIB < made.devices["CUDA0"].weights < made.device_bytes <= made.budgets["CUDA0"]
    with pytest.raises(DoesNotFit, match="`expert_cache: auto`"):
        plan(machine, MIXTURE, expert_cache=5 * GIB)
    for unsuited in plan(machine, "4B", expert_cache=GIB), plan(DESKTOP, MIXTURE, expert_cache=GIB):
        assert (unsuited.options.expert_cache, "expert_cache_unused" in codes(unsuited)) == (0, True)


def test_a_dense_model_can_keep_its_attention_on_a_small_card(plan):
    machine = described(10, 16, Device("CUDA0", "", int(3.8 * GIB), 4 * GIB))
    plain, moved = plan(machine, MEDIUM), plan(machine, MEDIUM, placement="attention on the GPU")
    assert plain.options.gpu_layers < moved.options.gpu_layers == moved.layers
    assert (moved.host.kv, moved.options.context) == (0, plain.options.context)
    assert 0 <= moved.budgets["CUDA0"] - moved.device_bytes < GIB / 8
    assert f"feed-forward weights of its first {moved.options.cpu_feed_forward} layers" in moved.notices[0].message
    assert plan(machine, MEDIUM, placement="attention on the GPU", gpu_layers=10).placement == "plain"
