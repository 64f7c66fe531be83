"""Each version of the list of pulled models, with a GGUF that was downloaded and one that was converted.

Version 1 was written by d7f2af8. Version 2, by de0c8f1, also has a converted adapter. Version 3, by 564d598, has the
second version of a converted model.
"""

import json
import os
import tarfile
from pathlib import Path

import httpx
import pytest

from tests.release.stored import ROOT, SAMPLES, command, listed
from tests.support.server import serve

REPOS = ["o/pulled", "o/converted"]


@pytest.fixture(params=[1, 2, 3])
def released(request, tmp_path, monkeypatch):
    """The list's contents. Its files are back in place, and the Hub is out of reach."""
    with tarfile.open(SAMPLES / f"downloads-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    text = (SAMPLES / f"models-{request.param}.json").read_text().replace(ROOT, tmp_path.as_posix())
    (tmp_path / "cache" / "models.json").write_text(text, encoding="utf-8")
    contents = json.loads(text)
    for path, identity in contents["ours"].items():
        if identity:  # an archive rounds the times that tell our files from others
            os.utime(path, ns=(identity[1], identity[1]), follow_symlinks=False)
    (tmp_path / "models.yaml").write_text("models: {}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("LLAMASERVE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMASERVE_CATALOG", str(tmp_path / "models.yaml"))
    return contents


def complete(server, model):
    body = {"model": model, "prompt": "a", "n_predict": 3, "temperature": 0, "n_probs": 1}
    return httpx.post(f"{server.url}/completion", json=body, timeout=120).json()


@pytest.mark.slow
def test_both_are_listed_and_need_no_download_or_conversion(released, tmp_path):
    assert [source for _, source in listed(tmp_path / "models.yaml").values()] == REPOS
    for repo in REPOS:
        gguf = Path(released["models"][repo]["gguf"])
        written = gguf.stat().st_mtime_ns
        assert Path(command("pull", repo).strip()) == gguf
        assert gguf.stat().st_mtime_ns == written


@pytest.mark.parametrize("released", [1, 3], indirect=True)
@pytest.mark.slow
def test_both_are_served(released, tmp_path):
    with serve(tmp_path, {}) as server:
        assert complete(server, "o/pulled")["content"] == "Pulled."
        assert complete(server, "o/converted")["tokens_predicted"] > 0


@pytest.mark.parametrize("released", [2], indirect=True)
@pytest.mark.slow
def test_a_converted_adapter_still_changes_the_reply(released, tmp_path):
    (adapter,) = tmp_path.glob("cache/converted/adapter-*-v1.gguf")
    entries = {"tuned": {"hf": "o/converted", "adapters": [str(adapter)]}, "plain": {"hf": "o/converted"}}
    with serve(tmp_path, entries) as server:
        tuned, plain = complete(server, "tuned"), complete(server, "plain")
    assert tuned["completion_probabilities"] != plain["completion_probabilities"]


def test_rm_still_knows_which_files_are_ours(released):
    ours = [path for path in released["ours"] if os.path.lexists(path)]
    for repo in released["models"]:
        command("rm", repo)
    assert len(ours) > 8
    assert [path for path in ours if os.path.lexists(path)] == []
