"""The list of pulled models, with a GGUF that was downloaded and one that was converted."""

import json
import os
import tarfile
from pathlib import Path

import httpx
import pytest

from tests.release.stored import ROOT, SAMPLES, command, downloads_environment, listed
from tests.support.server import serve


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The list's contents. Its files are back in place, and the Hub is out of reach."""
    with tarfile.open(SAMPLES / "downloads.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    text = (SAMPLES / "models.json").read_text().replace(ROOT, tmp_path.as_posix())
    (tmp_path / "cache" / "models.json").write_text(text, encoding="utf-8")
    contents = json.loads(text)
    for path, identity in contents["ours"].items():
        if identity:  # an archive rounds the times that tell our files from others
            os.utime(path, ns=(identity[1], identity[1]), follow_symlinks=False)
    for name, value in (downloads_environment(tmp_path) | {"HF_HUB_OFFLINE": "1"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "models.yaml").write_text("models: {}")
    monkeypatch.setenv("LLAMASERVE_CATALOG", str(tmp_path / "models.yaml"))
    return contents


def test_both_are_listed_and_need_no_download_or_conversion(released, tmp_path):
    assert [source for _, source in listed(tmp_path / "models.yaml").values()] == ["o/pulled", "o/converted"]
    for repo, record in released["models"].items():
        written = Path(record["gguf"]).stat().st_mtime_ns
        assert Path(command("pull", repo).strip()) == Path(record["gguf"])
        assert Path(record["gguf"]).stat().st_mtime_ns == written


def test_both_are_served(released, tmp_path):
    with serve(tmp_path, {}) as server:
        pulled, converted = (
            httpx.post(f"{server.url}/completion", json={"model": repo, "prompt": "a", "n_predict": 3}, timeout=120)
            for repo in released["models"]
        )
    assert pulled.json()["content"] == "Pulled."
    assert converted.json()["tokens_predicted"] > 0


def test_rm_still_knows_which_files_are_ours(released):
    ours = [path for path in released["ours"] if os.path.lexists(path)]
    for repo in released["models"]:
        command("rm", repo)
    assert len(ours) > 8
    assert [path for path in ours if os.path.lexists(path)] == []
