import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from llamaserve.cli.main import app
from llamaserve.registry.catalog.entry import KEYS
from tests.support.metadata import with_metadata
from tests.support.scripts import llama3

CATALOG = """\
models:
  m:
    path: m.gguf
    n_ctx: 16384
    rope: {scaling: yarn}
    sampling: {top_k: 5}
    stop: ["\\e[2J"]
"""


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    with with_metadata({"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "llama.rope.freq_base": 5e5}):
        llama3("Hi").write(folder / "m.gguf")
    (folder / "models.yaml").write_text(CATALOG)
    runner = CliRunner(env={"LLAMASERVE_CACHE_DIR": str(folder / "cache")})
    return lambda *flags: runner.invoke(app, ["show", "m", "--catalog", str(folder / "models.yaml"), *flags])


def test_every_setting_has_its_value_and_source(show):
    shown = json.loads(show("--json").stdout)
    settings = {name: (entry["value"], Path(entry["source"]).name) for name, entry in shown["settings"].items()}
    assert settings.keys() == set(KEYS)
    expected = {
        "context": (16384, "models.yaml:4"),
        "kv_cache": ("f16", "default (auto)"),
        "rope.scaling": ("yarn", "models.yaml:5"),
        "rope.factor": (4, "models.yaml:5 (derived)"),
        "rope.base": (5e5, "GGUF"),
        "template": ("embedded", "GGUF"),
        "sampling.top_k": (5, "models.yaml:6"),
        "sampling.temperature": (0.6, "GGUF"),
        "sampling.top_p": (0.95, "default"),
    }
    assert {name: settings[name] for name in expected} == expected
    assert {"text": "<|eot_id|>", "source": "template"} in shown["end_markers"]
    assert shown["memory"]["host_bytes"] > 0


def test_vram_plans_for_any_card(show):
    shown = json.loads(show("--json", "--vram", "6GiB").stdout)
    assert shown["settings"]["gpu_layers"]["value"] == 2
    assert 0 < shown["memory"]["device_bytes"] < 6 * 2**30


def test_people_get_tables_and_a_bar_with_nothing_a_terminal_would_obey(show):
    text = show("--vram", "30MiB").stdout
    assert re.search(r"GPU: 2 of 2 layers, .*\n +\[#*=+\++\.+\]\n.*weights.*KV.*compute", text)
    assert r"\x1b[2J" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("size", ["6", "lots", "-1GiB"])
def test_a_size_that_is_none_is_refused(show, size):
    result = show(f"--vram={size}")
    assert result.exit_code == 2
    assert "6GiB" in result.stderr


def test_the_prompt_is_shown_as_the_model_gets_it(show):
    assert "user<|end_header_id|>\n\nWhy?<|eot_id|><|start_header_id|>assistant" in show("--prompt", "Why?").stdout
