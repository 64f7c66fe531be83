"""Each fault is found on a model built to have it, and the lines that `doctor` prints cure it."""

import re
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import yaml
from typer.testing import CliRunner

from llamaserve.cli.checks import installation
from llamaserve.cli.checks.installation import judge_build, judge_gpus
from llamaserve.cli.main import app
from llamaserve.core.machine.engine import Build
from llamaserve.core.machine.gpus import Gpu
from llamaserve.core.model.memory_profile import Device
from scripts.published_models import real_model
from tests.support.nodes import node
from tests.support.projectors import write_projector
from tests.support.puppet import Puppet
from tests.support.scripts import CHATML, chatml, llama3
from tests.support.server import write_catalog


@pytest.fixture(scope="module", autouse=True)
def machine_checked_once():
    with patch.object(installation, "describe_build", cache(installation.describe_build)):
        yield


def doctor(folder, entry):
    """The faults that it names, and the catalog lines that it prints."""
    catalog = write_catalog(folder, {"m": entry})
    result = CliRunner().invoke(app, ["doctor", "m", "--catalog", str(catalog)], catch_exceptions=False)
    faults = re.findall(r"^fault +([^:]+):", result.stdout, re.MULTILINE)
    assert result.exit_code == bool(faults), result.stdout
    return faults, yaml.safe_load("\n".join(re.findall(r"^ {11}(.+)", result.stdout, re.MULTILINE))) or {}


RUNS_PAST_A_MARKER = Puppet(
    ["Hi", "<|fin|>", " more"], CHATML, ["<|im_start|>", "<|fin|>"], eos="<|im_end|>", loop_from=0
)
YARN = {"scaling": "yarn", "factor": 2, "original_context": 4096}


@pytest.mark.parametrize(
    ("entry", "fault", "lines"),
    [
        ({"path": RUNS_PAST_A_MARKER}, "never stops", {"stop": ["<|fin|>"]}),
        ({"path": chatml("Hi", "\nHuman:", " Who?")}, "never stops", {"stop": ["\nHuman:"]}),
        ({"path": chatml("Hi"), "stop": ["Hi"]}, "stops at once", {"stop": []}),
        ({"path": replace(llama3("Hi"), template=CHATML)}, "wrong template", {"template": "llama3"}),
        ({"path": chatml("Hi", template=None)}, "wrong template", {"template": "chatml"}),
        ({"path": chatml("Hi"), "context": 8192}, "context past training", {"rope": YARN}),
    ],
)
@pytest.mark.slow
def test_a_fault_is_named_and_its_lines_cure_it(tmp_path, entry, fault, lines):
    assert doctor(tmp_path, entry) == ([fault], lines)
    assert doctor(tmp_path, entry | lines | {"path": tmp_path / "m.gguf"}) == ([], {})


@pytest.mark.parametrize(
    ("entry", "fault", "keys"),
    [
        ({"path": chatml("Hi", " #tag", " #more", loop_from=1)}, "never stops", {"max_tokens", "sampling"}),
        ({"path": chatml()}, "stops at once", {"template"}),
        ({"path": chatml("Hi"), "template": "llama3"}, "wrong template", set()),
    ],
)
@pytest.mark.slow
def test_a_fault_that_no_line_is_sure_to_cure_is_named(tmp_path, entry, fault, keys):
    faults, lines = doctor(tmp_path, entry)
    assert (faults, lines.keys()) == ([fault], keys)


@pytest.mark.slow
def test_a_device_that_holds_nothing_is_a_fault(tmp_path):
    with node() as device:
        entry = {"path": chatml("Hi"), "rpc": [device.address], "gpu_layers": 0}
        assert doctor(tmp_path, entry) == (["GPU unused"], {"gpu_layers": "auto"})
        assert doctor(tmp_path, entry | {"gpu_layers": "auto"}) == ([], {})


def test_a_gpu_that_the_engine_cannot_drive_is_a_fault():
    (finding,) = judge_gpus([], card := [Gpu("RTX 3060", "NVIDIA", "cuda")], [])
    assert (finding.level, finding.topic) == ("fault", "GPU unused")
    assert re.search("RTX 3060.*llamaserve engine install$", finding.message)
    assert [finding.level for finding in judge_gpus([Device("CUDA0", "a card", 1, 2)], card, ["cuda"])] == ["ok"]
    integrated = Device("Vulkan0", "Intel", 1, 2, shares_ram=True)
    assert [finding.level for finding in judge_gpus([integrated], card, ["vulkan"])] == ["ok", "fault"]


def test_a_build_without_rpc_or_the_cpus_instructions_gets_notes():
    findings = judge_build(Build("1", ("SSE3",), has_rpc=False), ["sse3", "avx2"])
    assert [finding.topic for finding in findings if finding.level == "note"] == ["no RPC", "slow build"]


@pytest.mark.real_model
def test_a_sound_model_has_no_fault(tmp_path):
    assert doctor(tmp_path, real_model("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")) == ([], {})


def test_a_projector_that_the_engine_cannot_use(tmp_path):
    write_projector(tmp_path / "wide.gguf", width=128)
    faults, _ = doctor(tmp_path, {"path": chatml("Red"), "mmproj": "wide.gguf"})
    assert faults == ["projector"]


@pytest.mark.slow
def test_a_projector_that_may_be_another_s_is_pointed_out_and_the_line_makes_it_see(tmp_path):
    write_projector(tmp_path / "mmproj-other.gguf")
    faults, lines = doctor(tmp_path, {"path": chatml("Red")})
    assert (faults, lines) == ([], {"projector": str(tmp_path / "mmproj-other.gguf")})
    assert doctor(tmp_path, {"path": chatml("Red"), **lines}) == ([], {})
