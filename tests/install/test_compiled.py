import os
import shlex
import shutil
import sys

import pytest

from llamaserve.core.machine.gpus import Gpu
from llamaserve.install import compiled, pip
from tests.support.engines import write_program

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="a Mac builds for Metal")


@pytest.fixture(autouse=True)
def no_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compiled, "unpack_source", lambda folder: folder)
    for name in ("CMAKE_ARGS", "CXX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def build_with(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "has_compiler", lambda: True)

    def build(python, said):
        monkeypatch.setattr(pip, "PIP", [sys.executable, "-c", f"import os, sys; {python}"])
        return compiled.compiled_for([], tmp_path)[0].wheel(said.append)

    return build


def test_cuda_is_built_only_for_a_card_with_its_toolkit_and_the_cpu_comes_next(tmp_path):
    card = [Gpu("card", "NVIDIA", "cuda")]
    if not shutil.which("/usr/local/cuda/bin/nvcc"):
        assert [each.backend for each in compiled.compiled_for(card, tmp_path)] == ["cpu"]
    write_program(tmp_path, "nvcc", "")
    assert [each.backend for each in compiled.compiled_for([], tmp_path)] == ["cpu"]
    assert ["-DGGML_CUDA=ON" in each.flags for each in compiled.compiled_for(card, tmp_path)] == [True, False]


def test_the_engine_is_built_once_for_each_set_of_flags(build_with, monkeypatch):
    writes = "print('  [1/4] c++'); open(sys.argv[-2] + '/a.whl', 'w').write(os.environ['CMAKE_ARGS'])"
    first = build_with(writes, said := [])
    assert build_with(writes, said) == first
    assert sum("25% compiled" in line for line in said) == 1
    monkeypatch.setitem(os.environ, "CMAKE_ARGS", "-DGGML_VULKAN=ON")
    assert "VULKAN" in build_with(writes, said).read_text()
    assert "VULKAN" not in first.read_text()


def test_a_failed_build_shows_its_last_lines_and_is_not_kept(build_with, tmp_path):
    with pytest.raises(pip.InstallFailed, match="fatal error: out of memory"):
        build_with("sys.exit('fatal error: out of memory')", [])
    assert not list(tmp_path.rglob("*.whl"))


@pytest.mark.parametrize(
    ("instructions", "compiler", "is_off"),
    [("amx_int8", "12.2.0", True), ("amx_int8", "13.3.0", False), ("amx_int8", "", False), ("avx2", "12.2.0", False)],
)
def test_amx_is_off_for_a_compiler_that_breaks_it(tmp_path, monkeypatch, instructions, compiler, is_off):
    monkeypatch.setattr(compiled, "processor", lambda: f"flags : sse {instructions}")
    monkeypatch.setattr(compiled, "output", lambda *_: compiler)
    assert ("-DCMAKE_CXX_FLAGS=-mno-amx-int8" in compiled.compiled_for([], tmp_path)[0].flags) == is_off


@pytest.mark.parametrize(("name", "is_forced"), [("GeForce GTX 1660 Ti", True), ("MX550", True), ("GTX 1060", False)])
def test_a_card_without_tensor_cores_is_compiled_for_as_the_engine_advises(tmp_path, name, is_forced):
    write_program(tmp_path, "nvcc", "")
    flags = shlex.split(compiled.compiled_for([Gpu(name, "NVIDIA", "cuda")], tmp_path)[0].flags)
    advised = {"-DCMAKE_CUDA_ARCHITECTURES=61-virtual;80-virtual", "-DGGML_CUDA_FORCE_MMQ=ON"}
    assert (advised <= set(flags)) == is_forced
