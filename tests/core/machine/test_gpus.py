import os

import pytest

from llamaserve.core.machine import gpus
from llamaserve.core.machine.gpus import Gpu
from tests.support.engines import nvidia_driver, write_program

find_gpus = gpus.find_gpus.__wrapped__
AMD = {"dev/dri/renderD129": "", "sys/class/drm/renderD129/device/vendor": "0x1002\n"}
INTEL = {"dev/dri/renderD128": "", "sys/class/drm/renderD128/device/vendor": "0x8086\n"}


@pytest.fixture(autouse=True)
def no_drivers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path) + (os.pathsep + os.environ["PATH"] if os.name == "nt" else ""))
    monkeypatch.delenv("HIP_PATH", raising=False)
    monkeypatch.setattr("platform.system", lambda: "Linux")


@pytest.mark.parametrize(
    ("files", "found"),
    [
        (INTEL | AMD, [("AMD", "vulkan"), ("Intel", "vulkan")]),
        (AMD | {"dev/kfd": "", "opt/rocm/a": ""}, [("AMD", "rocm")]),
        ({"dev/nvidiactl": ""}, [("NVIDIA", "vulkan")]),
        ({"dev/dri/card0": "", "sys/class/drm/renderD128/device/vendor": "0x1002\n"}, []),
    ],
)
def test_a_card_counts_when_its_device_file_is_here(tmp_path, files, found):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [(gpu.vendor, gpu.backend) for gpu in find_gpus(tmp_path)] == found


def test_nvidia_s_driver_tells_its_cuda_and_each_card_s_capability(tmp_path):
    nvidia_driver(tmp_path, "12.8", [("A", "8.6"), ("B", "6.1")])
    expected = Gpu("A", "NVIDIA", "cuda", (12, 8), (8, 6)), Gpu("B", "NVIDIA", "cuda", (12, 8), (6, 1))
    assert find_gpus(tmp_path) == expected


def test_an_old_driver_tells_less_and_a_broken_one_nothing(tmp_path):
    write_program(tmp_path, "nvidia-smi", "print('A') if '=name' in asked else sys.exit(2)")
    assert find_gpus(tmp_path) == (Gpu("A", "NVIDIA", "cuda"),)
    write_program(tmp_path, "nvidia-smi", "print('NVIDIA-SMI has failed'); sys.exit(9)")
    assert find_gpus(tmp_path) == ()


@pytest.mark.parametrize(("processor", "backends"), [("arm64", ["metal"]), ("x86_64", [])])
def test_a_mac_has_a_gpu_for_us_if_it_has_apple_silicon(monkeypatch, processor, backends):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: processor)
    assert [gpu.backend for gpu in find_gpus()] == backends


@pytest.mark.skipif(os.name != "nt", reason="reads Windows' registry")
def test_windows_lists_its_display_adapters(tmp_path, monkeypatch):
    import winreg

    monkeypatch.setattr(winreg, "HKEY_LOCAL_MACHINE", winreg.HKEY_CURRENT_USER)
    monkeypatch.setattr(gpus, "_DISPLAY_ADAPTERS", "llamaserve-test")
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"llamaserve-test\0002") as key:
        winreg.SetValueEx(key, "MatchingDeviceId", 0, winreg.REG_SZ, r"PCI\VEN_1002&DEV_73FF")
        winreg.SetValueEx(key, "DriverDesc", 0, winreg.REG_SZ, "Radeon RX 6600")
    try:
        assert find_gpus(tmp_path) == (Gpu("Radeon RX 6600", "AMD", "vulkan"),)
    finally:
        for name in (r"llamaserve-test\0002", "llamaserve-test"):
            winreg.DeleteKey(winreg.HKEY_CURRENT_USER, name)
