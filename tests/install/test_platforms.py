"""What particular machines need before an engine can load, or to get a good one."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest

from llamaserve.core.errors import LlamaserveError
from llamaserve.core.machine import engine, visual_cpp
from llamaserve.install import attempts, pip
from llamaserve.install.installer import Installer
from llamaserve.install.on_path import how_to_get_on_path
from llamaserve.install.status import slow_build
from llamaserve.llama.import_engine import _set_variables
from scripts import set_up


@pytest.fixture
def windows_without(monkeypatch):
    def without(*names):
        def load(name, **_):
            if name in names:
                raise FileNotFoundError(name)

        monkeypatch.setattr("sys.platform", "win32")
        monkeypatch.setattr("ctypes.CDLL", load)

    return without


def test_windows_without_the_visual_cpp_runtime_is_told_before_any_download(windows_without, tmp_path, monkeypatch):
    installer = Installer(tmp_path, lambda _: None)
    monkeypatch.setattr(attempts, "installing", nullcontext)
    monkeypatch.setattr(set_up, "VENV", tmp_path / "venv")
    for module, name in (pip, "look_up"), (pip, "install_into"), (set_up, "make_venv"):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("it went on"))
    windows_without()
    assert visual_cpp.why_no_runtime() is None
    windows_without("vcomp140.dll")
    with pytest.raises(SystemExit, match=r"vcomp140\.dll.*vc_redist\.x64\.exe"):
        set_up.set_up(compile_first=False)
    with pytest.raises(LlamaserveError, match=r"vc_redist\.x64\.exe"):
        installer.install("vulkan")


@pytest.mark.skipif(os.name != "nt", reason="asks Windows' loader")
def test_a_library_of_the_runtime_that_windows_lacks_is_found_missing(monkeypatch):
    monkeypatch.setattr(visual_cpp, "_LIBRARIES", ("kernel32.dll", "absent140.dll"))
    assert "(absent140.dll)" in visual_cpp.why_no_runtime()


def test_a_toolkit_s_variable_is_dropped_on_windows_once_its_folder_has_gone(tmp_path, monkeypatch):
    for name in ("bin", "lib"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr("sys.platform", "win32")
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "removed"))
    monkeypatch.setenv("HIP_PATH", str(tmp_path))
    _set_variables()
    assert (os.environ.get("CUDA_PATH"), os.environ["HIP_PATH"]) == (None, str(tmp_path))


@pytest.mark.parametrize(("processor", "devices", "backends"), [("x86_64", "0", []), ("arm64", None, ["metal"])])
def test_metal_is_off_on_an_intel_mac(tmp_path, monkeypatch, processor, devices, backends):
    (tmp_path / "libggml-metal.dylib").touch()
    monkeypatch.setattr(os, "environ", {"LLAMA_CPP_LIB_PATH": str(tmp_path)})
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: processor)
    _set_variables()
    assert (os.environ.get("GGML_METAL_DEVICES"), engine.gpu_backends()) == (devices, backends)


def test_a_gpu_engine_without_avx2_is_called_slow_but_not_one_without_avx512():
    assert slow_build(["SSE3"], ["avx2", "avx512f"], has_gpu=True).endswith("engine install vulkan")
    assert slow_build(["AVX2"], ["avx2", "avx512f"], has_gpu=True) is None


def test_the_line_that_puts_the_command_on_the_path_works(tmp_path, monkeypatch):
    home = tmp_path / "a user's home"
    folder = home / ("Microsoft/WindowsApps" if os.name == "nt" else ".local/bin")
    others = [each for each in os.get_exec_path() if not shutil.which("llamaserve", path=each)]
    (folder if os.name == "nt" else home).mkdir(parents=True)
    monkeypatch.setenv("LOCALAPPDATA" if sys.platform == "win32" else "HOME", str(home))
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), *others]))
    subprocess.run(how_to_get_on_path().partition("run: ")[2], shell=True, check=True)
    assert subprocess.check_output("llamaserve --version", shell=True, cwd=tmp_path).startswith(b"llamaserve ")
    assert how_to_get_on_path() is None
