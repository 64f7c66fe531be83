"""Building our kernels, with the real commands in an environment of their own."""

import os
import shutil

import pytest

from llamaserve.core.machine.kernels import SOURCES
from llamaserve.install.kernels import engine_headers
from scripts.wheels import publish
from tests.support import engines
from tests.support.engines import write_program
from tests.support.random_models import write_random_model

pytestmark = [pytest.mark.installs, pytest.mark.skipif(os.name == "nt", reason="Windows never uses `cc`")]


@pytest.fixture
def machine(tmp_path):
    header = {"include/ggml.h": (engine_headers() / "ggml.h").read_bytes()}
    with engines.machine(tmp_path) as made:
        publish(tmp_path / "index/cpu", engines.engine_files() | header)
        yield made


def give_compiler(machine, *flags, replacing=None):
    """The system's `cc`, with further flags, and with other files in place of some."""
    arguments = f"[{shutil.which('cc')!r}, *({replacing or {}}.get(each, each) for each in sys.argv[1:]), *{flags!r}]"
    variables = f"dict(os.environ, PATH={os.environ['PATH']!r})"
    write_program(machine.programs, "cc", f"import os, sys; os.execve({arguments}[0], {arguments}, {variables})")


def attention_in_force(machine, *flags):
    model = write_random_model(machine.folder / "model.gguf", "llama")
    shown = machine.python("-m", "llamaserve", "show", model, *flags)
    return next(line.split()[1] for line in shown.splitlines() if line.strip().startswith("attention "))


def test_a_failed_build_costs_only_speed_and_is_explained_until_it_is_mended(machine):
    printed = machine.set_up()  # there is no compiler, and the index has no Zig
    assert "pip could not install ziglang" in printed and "engine install kernels" in printed
    assert machine.set_up() == ""
    assert "pip could not install ziglang" in machine.status()["no_kernels"]
    assert "engine install kernels" in machine.python("-m", "llamaserve", "doctor")
    assert attention_in_force(machine) == "engine"

    give_compiler(machine, "-O1")
    assert "now in use" in machine.install("kernels")
    assert machine.status()["no_kernels"] is None
    assert attention_in_force(machine) == "llamaserve"
    assert attention_in_force(machine, "--set", "attention=engine") == "engine"


def test_a_build_that_computes_wrongly_is_never_used(machine):
    (machine.folder / "wrong.c").write_text(
        (SOURCES / "attention.c").read_text().replace(".k = node->src[1]", ".k = node->src[2]")
    )
    give_compiler(
        machine, "-O1", f"-I{SOURCES}", replacing={str(SOURCES / "attention.c"): str(machine.folder / "wrong.c")}
    )
    assert "They disagree with the engine's attention" in machine.install("cpu")
    assert "They disagree" in machine.status()["no_kernels"]
