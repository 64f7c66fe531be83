import pytest

from llamaserve.core.machine.gpus import Gpu
from llamaserve.install.prebuilt import prebuilt_for


@pytest.mark.parametrize(
    ("driver", "capabilities", "best", "runtime"),
    [
        ((12, 4), [(8, 6)], "cu124", "nvidia-cublas-cu12==12.*"),
        ((12, 9), [(8, 6)], "cu125", "nvidia-cublas-cu12==12.*"),
        ((13, 1), [(12, 0)], "cu130", "nvidia-cublas==13.*"),
        ((13, 0), [(8, 6), (6, 1)], "cu125", "nvidia-cublas-cu12==12.*"),
        ((12, 0), [(7, 5)], "cu118", "nvidia-cublas-cu11==11.*"),
        (None, [None], "cu124", "nvidia-cublas-cu12==12.*"),
    ],
)
def test_the_newest_cuda_that_the_driver_and_every_card_run_comes_first(driver, capabilities, best, runtime):
    first, *_ = prebuilt_for("cuda", [Gpu("card", "NVIDIA", "cuda", driver, each) for each in capabilities])
    assert first.name == best
    assert runtime in first.runtime


@pytest.mark.parametrize(("driver", "capability"), [((11, 4), (8, 6)), ((12, 4), (5, 2))])
def test_no_cuda_engine_suits_an_old_driver_or_card(driver, capability):
    assert prebuilt_for("cuda", [Gpu("card", "NVIDIA", "cuda", driver, capability)]) == []
