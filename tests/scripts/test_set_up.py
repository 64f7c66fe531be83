import os

import pytest

from scripts import set_up

PROJECT = (set_up.ROOT / "pyproject.toml").read_text(encoding="utf-8")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="stands in for programs with shell scripts")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Starts from a Linux machine that has no programs at all."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(set_up.sys, "platform", "linux")
    for name in ("CMAKE_ARGS", "CXX"):
        monkeypatch.delenv(name, raising=False)

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
        return tmp_path / name

    return program


def test_cuda_is_built_only_for_a_gpu_that_answers(install):
    install("nvcc", "")
    install("nvidia-smi", "echo no driver; exit 9")
    assert set_up.choose_engine(PROJECT).flags == "-DGGML_NATIVE=ON -DGGML_RPC=ON -DLLAVA_BUILD=OFF"
    install("nvidia-smi", "echo A Card")
    assert "-DGGML_CUDA=ON" in set_up.choose_engine(PROJECT).flags


def test_a_missing_compiler_says_what_to_install(install):
    with pytest.raises(SystemExit, match="apt install build-essential"):
        set_up.find_or_build(set_up.choose_engine(PROJECT))


def test_the_engine_is_built_once_for_each_set_of_flags(install, monkeypatch, capsys):
    install("c++", "echo 12")
    writes_a_wheel = 'while [ "$1" != --wheel-dir ]; do shift; done; echo "$CMAKE_ARGS" > "$2/engine.whl"'
    monkeypatch.setattr(set_up, "PIP", [install("pip", f"echo '  [1/4] /usr/bin/c++ -c a.cpp'; {writes_a_wheel}")])

    first = set_up.find_or_build(set_up.choose_engine(PROJECT))
    assert set_up.find_or_build(set_up.choose_engine(PROJECT)) == first
    assert capsys.readouterr().out.count("25% compiled") == 1

    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_VULKAN=ON")
    assert "VULKAN" in set_up.find_or_build(set_up.choose_engine(PROJECT)).read_text()
    assert "VULKAN" not in first.read_text()


def test_a_failed_build_shows_its_last_lines_and_is_not_kept(install, monkeypatch, tmp_path):
    install("c++", "echo 12")
    monkeypatch.setattr(set_up, "PIP", [install("pip", "echo 'fatal error: out of memory'; exit 1")])
    with pytest.raises(SystemExit, match="fatal error: out of memory"):
        set_up.find_or_build(set_up.choose_engine(PROJECT))
    assert not list(tmp_path.rglob("*.whl"))
