"""The real commands and the real pip, in an environment of their own, against stand-in indexes and drivers."""

import socket
import zipfile
from pathlib import Path

import psutil
import pytest

from llamaserve.core.units import format_size
from scripts.wheels import publish
from tests.support import engines
from tests.support.engines import ILLEGAL_INSTRUCTION, MISSING_LIBRARY, nvidia_driver, write_program
from tests.support.server import wait_until

pytestmark = pytest.mark.installs


@pytest.fixture
def machine(tmp_path):
    with engines.machine(tmp_path) as made:
        made.publish("cpu")
        yield made


def has_compiled(machine):
    """Gives it a compiler, and a wheel where the compiled one is kept."""
    write_program(machine.programs, "c++", "print(12)")
    code = (
        "from llamaserve.install.compiled import *; from llamaserve.core.machine.gpus import *; "
        "from llamaserve import Settings; print(compiled_for(find_gpus(), Settings().cache_dir)[-1].wheels)"
    )
    kept, wheel = machine.folder / machine.python("-c", code).strip(), machine.publish("compiled")
    kept.mkdir(parents=True)
    wheel.rename(kept / wheel.name)


def test_the_first_set_up_installs_a_prebuilt_engine_and_the_second_does_nothing(machine):
    assert "No engine is installed" in machine.python("-m", "llamaserve", "engine", status=1)
    assert "It ran a model on the CPU" in machine.set_up()
    assert machine.set_up() == ""
    status = machine.status()
    assert (status["backend"], status["origin"], status["devices"]) == ("cpu", "prebuilt", [])


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (None, "The index has no wheel"),
        (MISSING_LIBRARY, "A library that the engine needs is missing"),
        (ILLEGAL_INSTRUCTION, "The engine died of an illegal instruction"),
        ("", "It finds no GPU"),
    ],
    ids=["missing", "import", "decode", "no device"],
)
def test_a_cuda_engine_that_fails_ends_in_one_that_works_and_make_run_keeps_it(machine, fault, why):
    nvidia_driver(machine.programs, cuda="12.1")
    if fault is not None:
        machine.publish("cu121", fault)
    printed = machine.set_up()
    assert f"Can't use the prebuilt cuda engine (cu121). {why}" in printed
    assert printed.index("(cu121)") < printed.index("vulkan") < printed.index("Installed the prebuilt cpu engine")
    has_compiled(machine)
    assert machine.set_up("--compile") == ""
    assert machine.engine() == "cpu"


def test_cuda_s_libraries_come_from_pypi_and_lie_beside_the_engine_when_it_is_proved(machine):
    nvidia_driver(machine.programs)
    for name in ("cuda-runtime", "cublas"):
        publish(machine.folder / "index/pypi", {f"nvidia/{name}/lib/a": b""}, f"nvidia-{name}-cu12", "12.4.1")
    machine.publish("cu124", "import os; raise Exception(sorted(os.listdir(__path__[0] + '/../nvidia')))")
    machine.publish("cu123")
    printed = machine.install()
    assert "['cublas', 'cuda-runtime']" in printed
    assert "cu123" not in printed


def test_a_failed_or_killed_switch_leaves_the_old_engine(machine):
    machine.install("cpu")
    machine.publish("vulkan", ILLEGAL_INSTRUCTION)
    assert "The engine that was installed stays" in machine.install("vulkan", status=1)

    proving = machine.folder / "proving"
    machine.publish("vulkan", f"import time; open({str(proving)!a}, 'w').close(); time.sleep(600)")
    with machine.start("-m", "llamaserve", "engine", "install", "vulkan") as installer:
        wait_until(proving.exists)
        assert "being installed right now" in machine.install("cpu", status=1)
        children = psutil.Process(installer.pid).children(recursive=True)
        installer.kill()
    assert not psutil.wait_procs(children, 30)[1] or all(child.status() == "zombie" for child in children)
    assert machine.engine() == "cpu"
    machine.install("cpu")
    assert len(list(machine.folder.glob("venv/**/llamaserve-engines/*/llama_cpp"))) == 1


def test_an_engine_installed_with_pip_wins_and_stays_until_the_user_asks_for_another(machine):
    machine.set_up()
    machine.python("-m", "pip", "install", "--force-reinstall", "--no-deps", machine.publish("mine"))
    has_compiled(machine)
    nvidia_driver(machine.programs)
    assert machine.set_up("--compile") == machine.set_up() == ""
    assert (machine.engine(), machine.status()["origin"]) == ("mine", "unknown")
    machine.install("cpu")
    assert machine.engine() == "cpu"
    assert len(list(machine.folder.glob("venv/**/llama_cpp_python-*.dist-info"))) == 1


def test_make_run_compiles_where_it_can_and_looks_for_a_prebuilt_engine_when_a_gpu_comes(machine):
    has_compiled(machine)
    assert "prebuilt" not in machine.set_up("--compile")
    assert (machine.engine(), machine.status()["origin"]) == ("compiled", "source")
    assert "stays" in machine.install()
    nvidia_driver(machine.programs, cuda="11.8")
    assert "(cu118)" in machine.set_up()
    assert machine.engine() == "compiled"
    assert machine.set_up() == ""


def test_make_run_takes_a_prebuilt_engine_where_there_is_no_compiler(machine):
    machine.set_up("--compile")
    assert machine.engine() == "cpu"


def test_an_index_that_cannot_be_reached_is_asked_once_and_each_cause_is_named(machine):
    nvidia_driver(machine.programs)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        machine.env["LLAMASERVE_ENGINE_INDEX"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        printed = machine.set_up(status=1)
    assert printed.count("The index can't be reached") == 1
    assert "apt install build-essential" in printed


def test_a_damaged_wheel_is_passed_over(machine):
    wheel = machine.publish("cpu")
    wheel.write_bytes(wheel.read_bytes()[:1000])
    assert not zipfile.is_zipfile(wheel)
    has_compiled(machine)
    assert "pip could not install" in machine.set_up()
    assert machine.engine() == "compiled"


def test_after_an_illegal_instruction_the_other_builds_for_that_runtime_are_tried(machine):
    nvidia_driver(machine.programs)
    machine.publish("cu124", ILLEGAL_INSTRUCTION)
    machine.publish_with_gpu("cu123", "cuda", (900, 90))
    machine.set_up()
    assert (machine.engine(), machine.status()["timings"]) == ("cu123", [])


def test_a_download_shows_its_size_resumes_and_leaves_no_spare_copies(machine):
    def drop_the_first_half_way(request, data):
        start = int((request.headers["Range"] or "=0-").partition("=")[2].rstrip("-"))
        request.send_response(206 if start else 200)
        request.send_header("Content-Length", len(data) - start)
        request.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        request.end_headers()
        request.wfile.write(data[start:] if start else data[: len(data) // 2])
        return True

    wheel = machine.publish("cpu", files={"lib/spare": b"", "bin/spare": b"", "include/kept.h": b""})
    machine.index.fault = drop_the_first_half_way
    assert f"a download of {format_size(wheel.stat().st_size)}" in machine.set_up()
    assert [bool(start) for _, start in machine.index.downloads] == [False, True]
    folder = Path(machine.status()["folder"])
    assert [(folder / name).exists() for name in ("lib", "bin", "include")] == [False, False, True]
    assert list(folder.parent.glob("*/")) == [folder]


@pytest.mark.parametrize("cause", ["server error", "index down"])
def test_a_failure_that_may_pass_is_tried_again_at_the_next_start(machine, cause):
    nvidia_driver(machine.programs)
    for name in ("cu124", "cu123"):
        machine.publish_with_gpu(name, "cuda", (900, 90))
    has_compiled(machine)
    machine.index.fault = lambda request, _: "/cu12" in request.path and not request.send_error(503)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if cause == "index down":
            machine.env["LLAMASERVE_ENGINE_INDEX"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "The next start tries it again" in machine.set_up()
        assert "Installed" not in machine.set_up()
    assert "cu123" not in dict(machine.index.downloads)
    machine.index.fault, machine.env = None, {}
    assert "Installed the prebuilt cuda engine (cu124)" in machine.set_up()
    assert machine.set_up() == ""


@pytest.mark.gpu
def test_a_gpu_engine_that_was_asked_for_is_proved_on_its_device_and_stays(machine):
    machine.publish("vulkan")
    assert "It ran a model on the CPU" not in machine.install("vulkan")
    status = machine.status()
    assert (status["origin"], len(status["devices"])) == ("prebuilt", 1)
    assert "tokens on the GPU" in machine.python("-m", "llamaserve", "doctor")
