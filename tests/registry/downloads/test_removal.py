"""Removing a download that other entries use."""

import os

import pytest

from llamaserve.core.model.spec import Adapter, ModelSpec
from llamaserve.registry.downloads.removal import ModelInUse
from llamaserve.registry.downloads.store import ModelStore
from tests.support.hub import stand_in_hub
from tests.support.projectors import write_projector

MODEL = ModelSpec(name="model", hf="o/m")


@pytest.fixture
def store(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        projector = write_projector(tmp_path / "p.gguf").read_bytes()
        hub.repos["o/m"] = {"m-Q4_K_M.gguf": b"GGUF four", "m-Q8_0.gguf": b"GGUF eight", "mmproj-F16.gguf": projector}
        yield ModelStore(tmp_path / "cache")


def fetch(store, spec):
    return store.fetch(spec, lambda _stage, _done: None)


def test_each_way_to_use_a_download_keeps_it_until_the_removal_is_forced(store, tmp_path):
    files, own = fetch(store, MODEL), tmp_path / "own.gguf"
    ways = [
        ("hf", {"hf": "o/m"}),
        ("path", {"path": files.path}),
        ("path", {"path": files.path.resolve()}),
        ("draft", {"hf": "o/large", "draft": "o/m", "speculation": "off"}),
        ("draft", {"path": own, "draft": files.path}),
        ("projector", {"path": own, "projector": files.projector.path}),
        ("adapters", {"path": own, "adapters": [Adapter(source="o/m")]}),
        ("adapters", {"path": own, "adapters": [Adapter(source=files.path.parent)]}),
    ]
    if os.name != "nt":
        (tmp_path / "link.gguf").symlink_to(files.path)
        ways.append(("path", {"path": tmp_path / "link.gguf"}))
    for key, values in ways:
        with pytest.raises(ModelInUse, match=rf"use them: other \(`{key}`\)\. "):
            store.remove(MODEL, [MODEL, ModelSpec(name="other", **values), ModelSpec(name="unrelated", path=own)])
        assert store.files_if_weights_exist(MODEL) == files
    store.remove(MODEL, [MODEL, ModelSpec(name="other", hf="o/m")], force=True)
    assert not files.path.exists()


def test_a_projector_that_an_entry_finds_by_itself_is_kept(store):
    own = fetch(store, MODEL).path.with_name("m-Q6_K.gguf")
    own.write_bytes(b"GGUF")
    with pytest.raises(ModelInUse, match=r"own \(`projector`\)"):
        store.remove(MODEL, [ModelSpec(name="own", path=own)])


def test_another_quant_is_no_obstacle_and_keeps_the_projector_that_it_shares(store):
    other = ModelSpec(name="other", hf="o/m:Q8_0")
    files, others = fetch(store, MODEL), fetch(store, other)
    assert store.remove(MODEL, [MODEL, other]).users == {"other": "projector"}
    assert not files.path.exists() and store.files_if_weights_exist(other) == others
