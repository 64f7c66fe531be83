import os
import struct
import sys

import pytest

from llamaserve.core.errors import CatalogError, UnknownModel
from llamaserve.registry.catalog.shipped import SHIPPED_PATH
from llamaserve.registry.catalog.source import CatalogSource, resolve
from llamaserve.registry.downloads.pulled_list import Record
from llamaserve.registry.downloads.store import ModelStore

TWO = "default: b\ndefaults: {context: 2k}\nmodels:\n  a: {path: a.gguf, aliases: [gpt-4o]}\n  b: {hf: o/m:Q8_0}\n"


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "cache")


@pytest.fixture
def catalog(tmp_path):
    (path := tmp_path / "models.yaml").write_text(TWO)
    return path


def add(path, content=b"GGUF"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("asked", "found"), [(None, "b"), ("a", "a"), ("A:latest", "a"), ("gpt-4o", "a"), ("o/m:q8_0", "b")]
)
def test_a_model_is_found_by_any_of_its_names(catalog, store, asked, found):
    assert CatalogSource(catalog, store).current().find(asked).name == found


def test_a_request_cannot_name_a_path_or_a_repo_of_its_own(catalog, store, tmp_path):
    for name in (str(add(tmp_path / "x.gguf")), "other/repo"):
        with pytest.raises(UnknownModel, match=r"The known models are: a, b\."):
            CatalogSource(catalog, store).current().find(name)


def test_an_edit_takes_effect_and_nothing_else_costs_a_read(catalog, store):
    source = CatalogSource(catalog, store)
    assert source.current() is source.current()
    catalog.write_text(TWO.replace("2k", "16k"))
    assert source.current().find("a").context == 16384


@pytest.mark.parametrize("broken", [TWO + "  c: {pth: c.gguf}", "", TWO.replace("  b:", "  bb:"), None])
def test_a_broken_edit_is_reported_once_and_the_last_good_catalog_stays(catalog, store, caplog, broken):
    source = CatalogSource(catalog, store)
    catalog.unlink() if broken is None else catalog.write_text(broken)
    assert [list(source.current().models) for _ in range(2)] == [["a", "b"]] * 2
    assert source.problem.startswith(str(catalog))
    assert caplog.text.count(source.problem) == 1

    catalog.write_text("models: {c: {path: c.gguf}}")
    assert (source.current().default, source.problem) == ("c", None)


def test_a_default_that_names_nothing_is_a_mistake(catalog, store):
    catalog.write_text(TWO.replace("default: b", "default: bb"))
    with pytest.raises(CatalogError, match=r":1: `default` names no model: 'bb'. Did you mean 'b'\?"):
        CatalogSource(catalog, store)


def test_folders_serve_each_model_once_and_no_projector(catalog, store, tmp_path, caplog):
    root = tmp_path / "LM Studio"
    for name in ("pub/one/one.Q4.gguf", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf", "pub/a.gguf"):
        add(root / name)
    for name in ("pub/one/mmproj-F16.gguf", "._one.gguf", ".trash/old.gguf", "notes.txt"):
        add(root / name)
    add(root / "eyes.gguf", b"GGUF" + struct.pack("<IQQQ20sIQ4s", 3, 0, 1, 20, b"general.architecture", 8, 4, b"clip"))
    if os.name != "nt":  # where few users may make links
        (root / "pub/loop").symlink_to(root)
    catalog.write_text(TWO + "folders: [LM Studio, LM Studio/pub/one, later]")

    source = CatalogSource(catalog, store)
    assert list(source.current().models) == ["a", "b", "big", "pub/a", "one.Q4"]
    big = source.current().find("big")
    assert (big.path, big.context) == (root / "big-00001-of-00002.gguf", 2048)

    assert f"There is no folder {tmp_path / 'later'}" in caplog.text
    add(tmp_path / "later/new.gguf")
    (root / "pub/one/one.Q4.gguf").unlink()
    assert list(source.current().models) == ["a", "b", "big", "pub/a", "new"]


def test_two_folders_without_brackets_are_one_with_a_warning_that_says_how_to_list_them(catalog, store, caplog):
    catalog.write_text("folders: a, b")
    assert [folder.name for folder in CatalogSource(catalog, store).folders] == ["a, b"]
    assert "For several folders, write `[a, b]`" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_text_gets_a_printable_one(catalog, store, tmp_path):
    path = add(tmp_path / "caf\udce9\x1b[2J.gguf")
    catalog.write_text("folders: .")
    (spec,) = CatalogSource(catalog, store).current().models.values()
    assert spec.path == path and spec.name.startswith("caf") and spec.name.isprintable()


def test_what_was_pulled_is_served_beside_the_catalog(catalog, store, tmp_path):
    source = CatalogSource(catalog, store)
    whole = Record(gguf=add(tmp_path / "m.gguf"))
    with ModelStore(store.cache_dir).pulled_list.edit() as contents:
        contents.models |= {"o/m:Q8_0": whole, "o/new": whole, "o/unfinished": Record()}
    assert list(source.current().models) == ["a", "b", "o/new"]


def test_a_commands_model_is_a_name_a_path_or_a_repo(catalog, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add(tmp_path / "dir/tiny.v2.gguf")
    source = CatalogSource(catalog, store, ["gpt-4o", "dir/tiny.v2.gguf", "hf.co/o/new:q4_0", "hf.co/o/m:Q8_0"])
    assert source.extra_names == ("a", "tiny.v2", "o/new:Q4_0", "b")
    assert source.current().find("tiny.v2").path == tmp_path / "dir/tiny.v2.gguf"
    assert source.current().default == "b"
    assert resolve("a.gguf", catalog, store).aliases == ("gpt-4o",)
    assert resolve("dir/a.gguf", catalog, store).path == tmp_path / "dir/a.gguf"
    with pytest.raises(UnknownModel, match="Did you mean 'a'"):
        resolve("aa", catalog, store)
    with pytest.raises(UnknownModel, match="Two files"):
        CatalogSource(catalog, store, ["x.gguf", "dir/x.gguf"])


def test_the_shipped_default_gives_way_to_the_command_line(store):
    assert CatalogSource(SHIPPED_PATH, store).current().default == "smollm2-360m"
    assert CatalogSource(SHIPPED_PATH, store, ["x.gguf"]).current().default == "x"
