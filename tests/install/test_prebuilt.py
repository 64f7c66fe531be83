import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from llamaserve.core.machine.gpus import Gpu
from llamaserve.install import pip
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


def test_on_windows_the_vulkan_wheel_stands_in_for_a_cpu_wheel_that_needs_a_newer_processor(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert [(each.backend, each.name) for each in prebuilt_for("cpu", [])] == [("cpu", "cpu"), ("cpu", "vulkan")]


def test_a_wheel_that_the_disk_cannot_hold_is_postponed_before_it_is_downloaded(tmp_path, monkeypatch):
    (wheel := tmp_path / "engine.whl").write_bytes(bytes(2**20))
    monkeypatch.setattr(pip, "look_up", lambda *_: [wheel.as_uri()])
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=4 * 2**20))
    with pytest.raises(pip.Postponed, match=r"download of 1\S* MiB that needs 5\S* MiB .* has 4\S* MiB free"):
        prebuilt_for("vulkan", [])[0].install_into(tmp_path / "engine", pytest.fail)


def test_pip_unpacks_beside_the_engine_and_a_disk_that_fills_is_a_cause_that_may_pass(tmp_path, monkeypatch):
    fails = "import sys, tempfile; open(sys.argv[-2], 'w').write(tempfile.gettempdir()); sys.exit('[Errno 28] No')"
    monkeypatch.setattr(pip, "PIP", [sys.executable, "-c", fails])
    with pytest.raises(pip.Postponed, match="is full"):
        pip.install_into(tmp_path / "engine", "wheel")
    assert Path((tmp_path / "engine").read_text()).parent == tmp_path


@pytest.mark.parametrize(
    ("system", "processor", "backend", "words"),
    [("Darwin", "x86_64", "cpu", "Intel Mac"), ("Windows", "ARM64", "cpu", "on Arm"), ("Linux", "", "cuda", "glibc")],
)
def test_a_machine_that_has_no_wheel_is_told_so(tmp_path, monkeypatch, system, processor, backend, words):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: processor)
    monkeypatch.setattr(pip, "look_up", lambda *_: [])
    with pytest.raises(pip.InstallFailed, match=words):
        prebuilt_for(backend, [])[0].install_into(tmp_path, print)
