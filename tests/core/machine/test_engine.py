import subprocess

from llamaserve.core.machine import engine
from tests.support.engines import write_program


def test_back_ends_are_read_from_the_engines_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    for name in ("libggml.so", "libggml-base.so.0.9", "libggml-cpu-haswell.so", "libggml-rpc.so"):
        (tmp_path / name).touch()
    assert engine.gpu_backends() == []
    for name in ("ggml-cuda.dll", "libggml-hip.so.0"):
        (tmp_path / name).touch()
    assert engine.gpu_backends() == ["cuda", "rocm"]


def test_the_printed_command_runs_in_the_shell_from_anywhere(tmp_path, monkeypatch):
    scripts = tmp_path / "Jo's clone & more" / ".venv" / "bin"
    scripts.parent.mkdir(parents=True)
    write_program(scripts, "llamaserve", "print(*sys.argv[1:])")
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(scripts))
    for folder in (tmp_path, scripts.parent.parent):
        monkeypatch.chdir(folder)
        assert subprocess.getoutput(engine.install_command("cuda")) == "engine install cuda"
    assert engine.install_command().startswith(".venv")
    monkeypatch.setenv("PATH", str(scripts))
    assert engine.install_command() == "llamaserve engine install"
