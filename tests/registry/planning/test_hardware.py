import pytest

from llamaserve.core.model.costs import Device
from llamaserve.registry.planning import hardware

GIB = 2**30


def test_back_ends_are_read_from_the_engines_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    for name in ("libggml.so", "libggml-base.so.0.9", "libggml-cpu-haswell.so", "libggml-rpc.so"):
        (tmp_path / name).touch()
    assert hardware.gpu_backends() == []
    (tmp_path / "ggml-cuda.dll").touch()
    assert hardware.gpu_backends() == ["cuda"]


@pytest.mark.parametrize(
    ("files", "vendor"),
    [
        ({"dev/nvidiactl": ""}, "NVIDIA"),
        ({"dev/dri/renderD128": "", "sys/class/drm/renderD128/device/vendor": "0x1002\n"}, "AMD"),
        ({"dev/dri/card0": "", "sys/class/drm/renderD128/device/vendor": "0x1002\n"}, None),
    ],
)
def test_a_card_counts_when_its_device_file_is_here(tmp_path, monkeypatch, files, vendor):
    monkeypatch.setattr("platform.system", lambda: "Linux")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.gpu_vendor(tmp_path) == vendor


def test_an_unusable_gpu_gets_the_command_that_fixes_it():
    assert hardware.unusable_gpu(None, []) is None
    assert 'CMAKE_ARGS="-DGGML_CUDA=ON -DGGML_RPC=ON" pip install' in hardware.unusable_gpu("NVIDIA", []).message
    assert "Check its driver" in hardware.unusable_gpu("NVIDIA", ["cuda"]).message


@pytest.mark.parametrize(
    ("total", "most", "budget"), [(4, None, 3.5), (24, None, 23), (24, 6 * GIB, 6), (4, 6 * GIB, 3.5)]
)
def test_the_margin_suits_the_card_and_gpu_memory_caps_it(total, most, budget):
    room = hardware.room_on([Device("GPU", "", total * GIB, total * GIB)], most, ram=None)
    assert room.devices == {"GPU": budget * GIB}
