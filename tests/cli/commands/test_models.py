import re
import subprocess
import sys
from pathlib import Path

import pytest

from llamaserve.cli.commands.models import list_models
from tests.support.hub import stand_in_hub
from tests.support.puppet import Puppet

pytestmark = pytest.mark.slow


@pytest.fixture
def llamaserve(tmp_path):
    def run(*arguments, status=0):
        command = [sys.executable, "-m", "llamaserve", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


def rows(table):
    return {name: rest for name, *rest in (re.split(r"\s{2,}", line.strip()) for line in table.splitlines()[1:])}


def test_a_model_is_pulled_listed_and_removed(llamaserve, tmp_path, monkeypatch):
    Puppet(["Hi"], template=None).write(mine := tmp_path / "mine.gguf")
    (tmp_path / "page.gguf").write_text("<html>")
    text = (
        "models:\n"
        "  mine: {path: mine.gguf}\n"
        "  gone: {path: gone.gguf}\n"
        "  page: {path: page.gguf}\n"
        "  later: {hf: o/later}\n"
    )
    (tmp_path / "models.yaml").write_text(text)
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"] = {"m-Q8_0.gguf": mine.read_bytes()}
        pulled = Path(llamaserve("pull", "hf.co/o/m:q8_0").splitlines()[-1])
        assert pulled.read_bytes() == mine.read_bytes()

        listed = rows(llamaserve("list"))
        assert {name: fits for name, (_, fits, *_) in listed.items()} == {
            "mine (default)": "yes",
            "gone": "-",
            "page": "unknown, see `show`",
            "later": "-",
            "o/m:Q8_0": "yes",
        }
        assert (listed["gone"][0], listed["later"][0]) == ("missing", "not downloaded")
        assert hub.downloads == [("m-Q8_0.gguf", 0)]

    assert "Removed o/m:Q8_0" in llamaserve("rm", "o/m:Q8_0")
    assert "your own file" in llamaserve("rm", "mine", status=1)
    assert mine.exists() and not pulled.exists()
    assert (tmp_path / "models.yaml").read_text() == text


def test_rm_names_the_entries_that_use_the_files_and_needs_force(llamaserve, tmp_path, monkeypatch):
    (tmp_path / "models.yaml").write_text("models: {plain: {hf: o/m}, large: {path: x.gguf, draft: plain}}")
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"] = {"m-Q8_0.gguf": b"GGUF"}
        pulled = Path(llamaserve("pull", "plain").splitlines()[-1])
    refusal = " ".join(llamaserve("rm", "plain", status=1).split())
    assert "large (`draft`)" in refusal and "rm --force plain" in refusal and pulled.exists()
    assert "Removed plain" in llamaserve("rm", "--force", "plain")
    assert not pulled.exists()


def test_list_marks_a_model_that_does_not_fit(tmp_path, monkeypatch, capsys):
    Puppet(["Hi"], template=None).write(tmp_path / "m.gguf")
    (catalog := tmp_path / "models.yaml").write_text("models: {m: {path: m.gguf, context: 1m, gpu_layers: 0}}")
    monkeypatch.setattr("llamaserve.registry.planning.hardware.ram_for_a_model", lambda *_: 100 * 2**20)
    list_models(catalog)
    assert rows(capsys.readouterr().out)["m (default)"][1] == "no"
