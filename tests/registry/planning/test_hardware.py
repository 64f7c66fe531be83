import pytest

from llamaserve.core.model.memory_profile import Device
from llamaserve.registry.planning import hardware

GIB = 2**30


@pytest.mark.parametrize(
    ("total", "most", "budget"), [(4, None, 3.5), (24, None, 23), (24, 6 * GIB, 6), (4, 6 * GIB, 3.5)]
)
def test_the_margin_suits_the_card_and_gpu_memory_caps_it(total, most, budget):
    room = hardware.limits_for_devices([Device("GPU", "", total * GIB, total * GIB)], most, ram=None)
    assert room.devices == {"GPU": budget * GIB}
