"""Pulls while the Hub is down and its cache holds part of the repo, and the repair of what such pulls once made."""

import json
import subprocess
import sys

import gguf
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.core.model.spec import Adapter, ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.gguf_file import leading_metadata
from tests.support.checkpoints import bert_repo, llama_repo
from tests.support.hub import stand_in_hub
from tests.support.projectors import write_projector

pytestmark = pytest.mark.slow

TEMPLATE = "{{ messages[0].content }}"
MODULES = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    chat, embedder = llama_repo(), bert_repo()
    del chat.files["tokenizer_config.json"]["chat_template"]
    chat.files |= {"chat_template.jinja": TEMPLATE, "generation_config.json": {}}
    embedder.files |= {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode_cls_token": True}}
    embedder.files |= {"tokenizer_config.json": {}, "config_sentence_transformers.json": {"prompts": {"query": "q"}}}
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        for name, repo in {"chat": chat, "embedder": embedder}.items():
            folder = repo.write(tmp_path / name)
            files = (path for path in folder.rglob("*") if path.is_file())
            hub.repos[f"o/{name}"] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        hub.repos["o/m"] = {
            "m-Q2_K.gguf": b"GGUF two",
            "m-Q4_K_M.gguf": b"GGUF four",
            "mmproj-F16.gguf": write_projector(tmp_path / "p.gguf").read_bytes(),
            "mtp-m-Q8_0.gguf": b"GGUF head",
        }
        yield hub


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "cache")


def quietly(_stage, _done):
    pass


def spec(repo, **keys):
    return ModelSpec(name=repo, hf=repo, **keys)


def in_another_program(code):
    imports = "from contextlib import suppress\nfrom huggingface_hub import *\n"
    subprocess.run([sys.executable, "-c", imports + code], check=True, capture_output=True)


def cache(repo, *names):
    in_another_program(f"for name in {names}:\n with suppress(Exception): hf_hub_download({repo!r}, name)")


def template_of(path):
    field = gguf.GGUFReader(path).get_field("tokenizer.chat_template")
    return field and field.contents()


def pull_part_as_released(hub, store, repo, *unseen):
    """Pulls without seeing some files, and leaves the list of downloads in version 2 of its format."""
    name = repo.partition(":")[0]
    whole = hub.repos[name]
    hub.repos[name] = {file: data for file, data in whole.items() if file not in unseen}
    path = store.pull(spec(repo), quietly).path
    hub.repos[name] = whole
    contents = json.loads(store.pulled_list.path.read_bytes()) | {"version": 2}
    del contents["listings"]
    for record in contents["models"].values():
        record.pop("is_checked")
    store.pulled_list.path.write_text(json.dumps(contents))
    return path


@pytest.mark.parametrize(
    ("repo", "missing"),
    [
        ("o/chat", "chat_template.jinja"),
        ("o/chat", "generation_config.json"),
        ("o/embedder", "modules.json"),
        ("o/embedder", "1_Pooling/config.json"),
        ("o/embedder", "config_sentence_transformers.json"),
    ],
)
def test_a_conversion_is_refused_while_a_file_that_could_change_it_is_unknown(hub, store, repo, missing):
    cache(repo, *(name for name in hub.repos[repo] if name != missing))
    hub.is_down = True
    with pytest.raises(ModelUnavailable, match=f"answered 503.*without {missing}"):
        store.fetch(spec(repo), quietly)
    assert store.pulled() == []


def test_a_cache_with_all_that_decides_is_converted(hub, store):
    del hub.repos["o/chat"]["generation_config.json"]
    cache("o/chat", *hub.repos["o/chat"], "generation_config.json")  # the client notes that the repo lacks it
    cache("o/embedder", *hub.repos["o/embedder"])
    hub.is_down = True
    assert template_of(store.fetch(spec("o/chat"), quietly).path) == TEMPLATE
    assert leading_metadata(store.fetch(spec("o/embedder"), quietly).path)["bert.pooling_type"] == gguf.PoolingType.CLS


def test_the_list_of_files_that_the_hub_s_client_kept_decides(hub, store):
    del hub.repos["o/chat"]["generation_config.json"]
    in_another_program("snapshot_download('o/chat'); snapshot_download('o/m', allow_patterns='*Q2_K*')")
    hub.is_down = True
    assert template_of(store.fetch(spec("o/chat"), quietly).path) == TEMPLATE
    with pytest.raises(ModelUnavailable, match=r"without m-Q4_K_M\.gguf"):
        store.fetch(spec("o/m"), quietly)


def test_the_list_of_files_from_our_own_pull_decides(hub, store):
    del hub.repos["o/m"]["m-Q4_K_M.gguf"]
    files = store.fetch(spec("o/m:Q2_K"), quietly)
    hub.is_down = True
    assert store.pull(spec("o/m"), quietly) == files


def test_a_cached_quant_is_not_taken_for_the_default_nor_a_namesake_for_the_file(hub, store):
    hub.repos["o/m"]["old/m-Q4_K_M.gguf"] = b"GGUF old"
    cache("o/m", "m-Q2_K.gguf")
    hub.is_down = True
    with pytest.raises(ModelUnavailable, match=r"name it: o/m:m-Q2_K\.gguf"):
        store.fetch(spec("o/m"), quietly)
    assert store.fetch(spec("o/m:Q2_K"), quietly).path.read_bytes() == b"GGUF two"
    hub.is_down = False
    cache("o/m", "old/m-Q4_K_M.gguf")
    hub.is_down = True
    with pytest.raises(ModelUnavailable, match=r"name it: o/m:old/m-Q4_K_M\.gguf"):
        store.fetch(spec("o/m:m-Q4_K_M.gguf"), quietly)


def test_a_projector_and_a_head_that_were_not_cached_come_with_the_next_pull(hub, store):
    hub.repos["o/m"] |= {"other-Q4_K_M.gguf": b"GGUF", "mmproj-other-F16.gguf": hub.repos["o/m"]["mmproj-F16.gguf"]}
    cache("o/m", "m-Q4_K_M.gguf", "mmproj-other-F16.gguf")
    hub.is_down = True
    assert store.fetch(spec("o/m"), quietly).companions == []
    hub.is_down = False
    names = [files.path.name for files in store.pull(spec("o/m"), quietly).companions]
    assert names == ["mmproj-F16.gguf", "mtp-m-Q8_0.gguf"]


def test_an_adapter_without_its_weights_is_refused(hub, store, tmp_path):
    hub.repos["o/lora"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": b""}
    cache("o/lora", "adapter_config.json")
    hub.is_down = True
    (tmp_path / "m.gguf").write_bytes(b"GGUF")
    with pytest.raises(ModelUnavailable, match=r"without adapter_model\.safetensors"):
        store.fetch(ModelSpec(name="m", path=tmp_path / "m.gguf", adapters=[Adapter(source="o/lora")]), quietly)


def test_a_released_record_of_the_wrong_quant_opens_offline_and_the_next_pull_repairs_it(hub, store):
    store.pull(spec("o/m:Q2_K"), quietly)
    wrong = pull_part_as_released(hub, store, "o/m", "m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf")
    hub.is_down, warnings = True, []
    assert store.fetch(spec("o/m"), quietly).path == store.pull(spec("o/m"), quietly, warnings.append).path == wrong
    assert len(warnings) == 1 and "could not be checked" in warnings[0]
    hub.is_down = False
    files = store.pull(spec("o/m"), quietly)
    assert [each.path.name for each in (files, files.draft)] == ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"]
    hub.is_down = True
    assert store.pull(spec("o/m"), quietly, warnings.append) == files and len(warnings) == 1
    store.remove(spec("o/m:Q2_K"))
    assert not wrong.exists()


def test_a_released_conversion_without_its_pooling_is_repaired(hub, store):
    wrong = pull_part_as_released(hub, store, "o/embedder", "modules.json", "1_Pooling/config.json")
    assert leading_metadata(wrong)["bert.pooling_type"] == gguf.PoolingType.MEAN
    assert leading_metadata(store.pull(spec("o/embedder"), quietly).path)["bert.pooling_type"] == gguf.PoolingType.CLS


@pytest.mark.parametrize("pulled", ["o/chat", "o/chat:Q8_0"])
def test_a_released_conversion_without_its_template_is_repaired_and_not_reused(hub, store, pulled):
    assert template_of(pull_part_as_released(hub, store, "o/chat", "chat_template.jinja")) is None
    assert template_of(store.pull(spec(pulled), quietly).path) == TEMPLATE


def test_a_sound_released_conversion_is_neither_downloaded_nor_converted_again(hub, store):
    pull_part_as_released(hub, store, "o/chat")
    before = store.files_if_weights_exist(spec("o/chat"))
    hub.downloads.clear()
    assert store.pull(spec("o/chat"), quietly) == before and hub.downloads == []


def test_an_embedder_of_the_first_converter_is_served_offline_and_converted_again_at_its_first_use_online(hub, store):
    embedder = spec("o/embedder")
    made = pull_part_as_released(hub, store, "o/embedder", "config_sentence_transformers.json")
    old = made.rename(made.with_name(f"{made.name.rpartition('-')[0]}-v1.gguf"))
    with store.pulled_list.edit() as contents:
        contents.models["o/embedder"].gguf, contents.models["o/embedder"].converter = old, 1
    hub.is_down = True
    assert store.files_if_complete(embedder) is None
    assert store.fetch(embedder, quietly).path == store.files_if_complete(embedder).path == old
    hub.is_down = False
    assert ModelStore(store.cache_dir).fetch(embedder, quietly).path == made
    assert ("config_sentence_transformers.json", 0) in hub.downloads
