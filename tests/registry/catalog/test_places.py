import errno
import os
import sys
from pathlib import Path

import pytest

from llamaserve.core.errors import CatalogError, UnknownModel
from llamaserve.registry.catalog.places import catalog_places, choose_catalog, editable_catalog
from llamaserve.registry.catalog.shipped import SHIPPED_PATH
from llamaserve.registry.catalog.source import CatalogSource, resolve
from llamaserve.registry.downloads.pulled_list import Record
from llamaserve.registry.downloads.store import ModelStore
from tests.support.server import llamaserve

OWN = "models: {mine: {path: mine.gguf}}"


@pytest.fixture
def users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_config_path", lambda name: tmp_path / name)
    (tmp_path / "llamaserve").mkdir()
    return tmp_path / "llamaserve/models.yaml"


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "cache")


def in_use(given=None):
    return choose_catalog(catalog_places(given))


def test_the_catalog_is_the_flags_then_this_folders_then_the_users_then_ours(users, tmp_path):
    assert in_use() == SHIPPED_PATH
    for place in (users, tmp_path / "models.yaml"):
        place.write_text(OWN)
        assert in_use() == place
    assert in_use(Path("other.yaml")) == tmp_path / "other.yaml"


def test_the_default_in_a_copy_of_an_older_shipped_catalog_gives_way_to_the_command_line(users, store):
    older = "default: smollm2-360m\nmodels:\n  smollm2-360m: {hf: HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0}\n"
    for text, default in (older, "x"), (older + "  mine: {path: mine.gguf}", "smollm2-360m"):
        users.write_text(text)
        assert CatalogSource(None, store, ["x.gguf"]).current().default == default
        assert editable_catalog(None).read_text() == text


def test_a_catalog_that_is_created_later_is_noticed_and_named_in_errors(users, store):
    source = CatalogSource(None, store)
    users.write_text(OWN)
    assert list(source.current().models) == ["mine"]
    with pytest.raises(UnknownModel) as error:
        source.current().find("other")
    assert str(users) in error.value.message


def test_shipped_names_keep_working_beside_the_users_catalog(users, store, tmp_path):
    users.write_text(OWN)
    repo = resolve("qwen3.5-4b", None, store).hf
    assert repo == CatalogSource(None, store).to_pull("qwen3.5-4b:latest").hf == "unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M"
    with store.pulled_list.edit() as contents:
        contents.models[repo] = Record(gguf=users)
    catalog = CatalogSource(None, store).current()
    assert list(catalog.models) == ["mine", "qwen3.5-4b"]
    assert catalog.get(repo) is catalog.get(f"hf.co/{repo}") is catalog.models["qwen3.5-4b"]


def test_a_file_in_a_folder_keeps_its_name_when_another_with_its_stem_appears(users, store, tmp_path):
    users.write_text("folders: ../found")
    for folder in ("z", "a"):
        (tmp_path / "found" / folder).mkdir(parents=True)
        (tmp_path / "found" / folder / "model.gguf").write_bytes(b"GGUF")
        models = CatalogSource(None, store).current().models  # as after a restart
    assert {name: spec.path.parent.name for name, spec in models.items()} == {"model": "z", "a/model": "a"}


@pytest.mark.skipif(sys.platform != "linux", reason="sets the config folder with XDG_CONFIG_HOME")
@pytest.mark.slow
def test_edit_creates_the_users_catalog_and_names_a_mistake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "my config"))
    monkeypatch.setenv("VISUAL", "sed -i s/smolvlm-256m:/mine:/")
    own = tmp_path / "my config/llamaserve/models.yaml"
    assert llamaserve("catalog").stdout.strip() == str(SHIPPED_PATH)
    assert llamaserve("catalog", "--edit").stdout.strip() == str(own)
    listed = llamaserve("list")
    assert "mine" in listed.stdout and f"The catalog is {own}" in listed.stderr
    monkeypatch.setitem(os.environ, "VISUAL", "sed -i s/hf:/hg:/")
    assert "Unknown key 'hg'" in llamaserve("catalog", "--edit").stderr


@pytest.mark.parametrize(
    "text",
    [
        "version: 2\nmodels:\n  - name: orders\n    columns: [id]",
        "models:\n  gpt: {provider: openai, path: /v1/chat}",
        "models:\n  small:\n    cmd: llama-server -m small.gguf",
        "- name: a\n- name: b",
        "{{ generated }}: [",
        "# nothing yet\n",
        "",
    ],
)
def test_another_tools_file_in_the_folder_is_passed_over(users, store, tmp_path, text):
    users.write_text(OWN)
    (tmp_path / "models.yaml").write_text(text)
    assert list(CatalogSource(None, store).current().models) == ["mine"]
    assert editable_catalog(None) == users


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("entry", ["hf: a/b\n    contxt: 8k", "path: m.gguf\n   context: 8k"])
def test_a_mistake_in_the_folders_catalog_is_still_reported(users, store, tmp_path, entry, encoding):
    (tmp_path / "models.yaml").write_text(f"models:\n  m:\n    {entry}\n", encoding=encoding)
    with pytest.raises(CatalogError, match=r"models\.yaml:4"):
        CatalogSource(None, store)


@pytest.mark.parametrize("text", ["models: {m: {path: m.gguf, rpc: 'a:1'}}", "defaults: {rpc: 'a:1'}"])
def test_only_a_catalog_that_the_user_chose_can_name_nodes(users, store, tmp_path, text):
    running = CatalogSource(None, store)
    (tmp_path / "models.yaml").write_text(text)
    with pytest.raises(CatalogError, match=r"`rpc` sends your prompts.*--catalog models\.yaml"):
        CatalogSource(None, store)
    assert not any(spec.rpc for spec in running.current().models.values())
    assert resolve("m.gguf" if "defaults" in text else "m", Path("models.yaml"), store).rpc == ("a:1",)


@pytest.mark.slow
def test_commands_say_what_they_did_with_the_folders_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (found := tmp_path / "models.yaml").write_text(OWN)
    for command in (["show", "mine"], ["run", "mine", "Hi", "--port", "0"], ["pull", "mine"], ["rm", "mine"]):
        assert f"Using the catalog in this folder: {found}" in llamaserve(*command).stderr
    assert "this folder" not in llamaserve("show", "mine", "--catalog", found).stderr
    found.write_text("models: [orders]")
    listed = llamaserve("list")
    assert listed.returncode == 0
    assert f"Passing over {found}" in listed.stderr


def test_a_full_disk_leaves_no_catalog_and_an_empty_one_hides_nothing(users, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(Path, "read_bytes", no_room)  # it fails with the new file already open
        with pytest.raises(CatalogError, match="No space left"):
            editable_catalog(None)
    assert not any(users.parent.iterdir())
    users.touch()
    assert in_use() == SHIPPED_PATH
    assert editable_catalog(None).read_bytes() == users.read_bytes() == SHIPPED_PATH.read_bytes()
