import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.model.spec import Adapter, ModelSpec
from llamaserve.registry.downloads.store import ModelStore
from tests.support.adapters import write_peft_adapter
from tests.support.checkpoints import llama_repo, smolvlm_repo
from tests.support.hub import COMMIT, stand_in_hub
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

MIB = 2**20
Q4, Q8 = b"GGUF four", b"GGUF eight"
LARGE = b"GGUF" + random.Random(0).randbytes(25 * MIB)  # the client writes 10 MiB at a time


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        hub.repos["o/m"] = {"m-Q4_K_M.gguf": Q4, "m-Q8_0.gguf": Q8, "README.md": b"hello"}
        hub.repos["o/large"] = {"large-Q4_K_M.gguf": LARGE}
        yield hub


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "cache")


def spec(repo):
    return ModelSpec(name=repo, hf=repo)


def fetch(store, repo, on_progress=lambda _stage, _done: None):
    return store.fetch(spec(repo), on_progress).path


def hub_files(tmp_path):
    return sorted(path for path in tmp_path.glob("hf/hub/models--*/**/*") if not path.is_dir())


def download_as_another_program(name):
    code = f"import huggingface_hub; huggingface_hub.hf_hub_download('o/m', {name!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def kill_a_pull_half_way(hub, store, tmp_path):
    hub.stall_at = 15 * MIB
    with subprocess.Popen([sys.executable, "-m", "llamaserve", "pull", "o/large"], stderr=subprocess.DEVNULL) as pull:
        try:
            partial = wait_until(lambda: next((f for f in hub_files(tmp_path) if f.stat().st_size >= 10 * MIB), None))
            with pytest.raises(ModelUnavailable, match="being fetched right now"):
                store.remove(spec("o/large"))
        finally:
            for process in (*psutil.Process(pull.pid).children(recursive=True), pull):
                with suppress(psutil.NoSuchProcess):  # on Windows, a child ends with the launcher that started it
                    process.kill()
    hub.stall_at = None
    return partial


def test_a_model_is_downloaded_once_with_progress_and_then_needs_no_hub(hub, store, tmp_path):
    assert store.files_if_weights_exist(spec("o/large")) is None
    seen = []
    path = fetch(store, "o/large", lambda stage, done: seen.append(done))
    assert path.read_bytes() == LARGE
    assert path.is_relative_to(tmp_path / "hf")
    assert seen == sorted(seen) and seen[-1] == 1 and any(0 < done < 1 for done in seen)

    hub.repos.clear()
    again = ModelStore(tmp_path / "cache")
    assert fetch(again, "o/large") == again.files_if_weights_exist(spec("o/large")).path == path
    assert again.pulled() == ["o/large"]

    assert store.remove(spec("o/large")).freed >= len(LARGE)
    assert not list(tmp_path.glob("hf/hub/models--*"))
    assert again.pulled() == []


def test_every_part_of_a_split_model_is_fetched(hub, store):
    hub.repos["o/split"] = {f"Q6_K/m-Q6_K-0000{part}-of-00002.gguf": b"GGUF %d" % part for part in (2, 1)}
    first = fetch(store, "o/split:q6_k")
    second = first.with_name("m-Q6_K-00002-of-00002.gguf")
    assert (first.read_bytes(), second.read_bytes()) == (b"GGUF 1", b"GGUF 2")
    second.unlink()
    assert store.files_if_weights_exist(spec("o/split:Q6_K")) is None


def test_safetensors_are_converted_once_and_again_by_another_converter(hub, store, tmp_path, monkeypatch):
    source = llama_repo().write(tmp_path / "source")
    hub.repos["o/tiny"] = {file.name: file.read_bytes() for file in source.iterdir()} | {"pytorch_model.bin": b"0"}
    stages = {}
    path = fetch(store, "o/tiny", stages.__setitem__)
    assert stages == {"downloading": 1, "converting": 1}
    assert path.is_relative_to(store.cache_dir) and "Q8_0" in path.name
    assert store.files_if_weights_exist(spec("o/tiny")).path == path
    assert ("pytorch_model.bin", 0) not in hub.downloads

    old = path.rename(path.with_name(f"{path.name.rpartition('-')[0]}-v1000.gguf"))
    with store.pulled_list.edit() as contents:
        contents.set_weights("o/tiny", old, is_checked=True, converter=1000)
    store.pulled_list.claim("o/tiny", old)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch(store, "o/tiny") == path

    (mine := path.with_name("mine.gguf")).write_bytes(Q4)
    store.remove(spec("o/tiny"))
    assert list(path.parent.iterdir()) == [mine]
    assert hub_files(tmp_path) == []


@pytest.mark.parametrize(("repo", "has_projector"), [(smolvlm_repo, True), (llama_repo, False)])
def test_a_projector_is_converted_only_from_a_vision_model(hub, store, tmp_path, repo, has_projector):
    hub.repos["o/tiny"] = {file.name: file.read_bytes() for file in repo().write(tmp_path / "source").iterdir()}
    fetch(store, "o/tiny:F16")
    assert bool(store.files_if_weights_exist(spec("o/tiny:F16")).projector) == has_projector


def test_an_adapter_s_repo_is_converted_and_rm_takes_back_all_of_it(hub, store, tmp_path):
    base = llama_repo().convert(tmp_path)
    hub.repos["o/lora"] = {file.name: file.read_bytes() for file in write_peft_adapter(tmp_path / "p", base).iterdir()}
    tuned = ModelSpec(name="m", path=base, adapters=[Adapter(source="o/lora")])
    (adapter,) = store.fetch(tuned, print).adapters
    assert store.files_if_complete(tuned).adapters == (adapter,)
    store.remove(spec("o/lora"))
    assert list(adapter.path.parent.iterdir()) == hub_files(tmp_path) == []


def test_a_killed_pull_leaves_no_model_and_resumes(hub, store, tmp_path):
    kill_a_pull_half_way(hub, store, tmp_path)
    assert store.pulled() == []
    assert fetch(store, "o/large").read_bytes() == LARGE
    assert hub.downloads[-1] == ("large-Q4_K_M.gguf", 10 * MIB)
    assert not list(tmp_path.glob("hf/**/*.incomplete"))


def test_a_damaged_partial_file_is_started_again(hub, store, tmp_path):
    kill_a_pull_half_way(hub, store, tmp_path).write_bytes(b"\0" * MIB)
    assert fetch(store, "o/large").read_bytes() == LARGE


def test_a_download_with_the_wrong_checksum_is_refused(hub, store):
    hub.damage = bytes.upper
    with pytest.raises(ModelUnavailable, match="arrived damaged"):
        fetch(store, "o/m")
    assert store.pulled() == []


def test_a_model_larger_than_the_free_space_is_refused_before_it_starts(hub, store):
    hub.headers["X-Linked-Size"] = 2**60
    with pytest.raises(ModelUnavailable, match=r"o/m needs .* of disk space"):
        fetch(store, "o/m")
    assert hub.downloads == []


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_a_disk_that_fills_up_is_named_and_rm_takes_back_the_part(hub, store, tmp_path):
    import resource

    fetch(store, "o/m")
    before = hub_files(tmp_path)
    pull = subprocess.run(
        [sys.executable, "-m", "llamaserve", "pull", "o/large"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB)),
        capture_output=True,
        text=True,
    )
    assert pull.returncode == 1 and "Make room there" in pull.stderr
    assert store.pulled() == ["o/m"]
    assert store.remove(spec("o/large")).freed == MIB
    assert hub_files(tmp_path) == before


def test_pulls_at_once_share_a_download_and_lose_no_record(hub, tmp_path):
    repos = ["o/m", "o/m", "o/m:Q4_K_M", "o/m:Q8_0"]
    with ThreadPoolExecutor(len(repos)) as threads:
        paths = list(threads.map(lambda repo: fetch(ModelStore(tmp_path / "cache"), repo), repos))
    assert [path.read_bytes() for path in paths] == [Q4, Q4, Q4, Q8]
    assert sorted(hub.downloads) == [("m-Q4_K_M.gguf", 0), ("m-Q8_0.gguf", 0)]

    store = ModelStore(tmp_path / "cache")
    assert sorted(store.pulled()) == sorted(set(repos))
    assert store.remove(spec("o/m")).kept
    assert store.files_if_weights_exist(spec("o/m:Q4_K_M")).path.read_bytes() == Q4
    store.remove(spec("o/m:Q4_K_M"))
    assert not paths[0].exists() and paths[3].read_bytes() == Q8
    store.remove(spec("o/m:Q8_0"))
    assert hub_files(tmp_path) == []


def test_what_was_in_the_hubs_cache_is_used_offline_and_never_deleted(hub, store, tmp_path, monkeypatch):
    download_as_another_program("m-Q8_0.gguf")
    theirs = hub_files(tmp_path)
    fetch(store, "o/m:Q4_K_M")

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch(store, "o/m:Q8_0").read_bytes() == Q8
    with pytest.raises(ModelUnavailable, match="HF_HUB_OFFLINE is set"):
        fetch(store, "o/large")

    removal = store.remove(spec("o/m:Q8_0"))
    assert (removal.freed, removal.kept) == (0, True)
    store.remove(spec("o/m:Q4_K_M"))
    assert hub_files(tmp_path) == theirs


def test_rm_spares_a_file_that_the_user_downloaded_again(hub, store, tmp_path):
    path = fetch(store, "o/m")
    shutil.rmtree(tmp_path / "hf")
    download_as_another_program(path.name)
    assert store.remove(spec("o/m")).freed == 0
    assert path.read_bytes() == Q4


def test_without_links_a_download_is_moved_into_place_and_never_copied(hub, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    path = fetch(store, "o/large")
    assert [file for file in hub_files(tmp_path) if file.stat().st_size >= len(LARGE)] == [path]
    assert store.remove(spec("o/large")).freed >= len(LARGE)
    assert hub_files(tmp_path) == []


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses to delete an open file")
def test_rm_leaves_a_loaded_model_whole_and_says_to_stop_it(hub, store):
    with fetch(store, "o/m").open("rb"), pytest.raises(ModelUnavailable, match="llamaserve stop o/m"):
        store.remove(spec("o/m"))
    assert store.files_if_weights_exist(spec("o/m")).path.read_bytes() == Q4
    assert store.remove(spec("o/m")).freed


@pytest.mark.skipif(os.name == "nt", reason="Windows lets few users make links")
def test_rm_spares_a_file_that_a_later_commit_links_to(hub, store):
    path = fetch(store, "o/m")
    later = path.parents[1] / COMMIT.replace("0", "1") / path.name
    later.parent.mkdir()
    later.symlink_to(path.readlink())
    store.remove(spec("o/m"))
    assert later.read_bytes() == Q4


def test_rm_refuses_the_users_own_file_and_what_was_never_fetched(store, tmp_path):
    (mine := tmp_path / "mine.gguf").write_bytes(Q4)
    with pytest.raises(ModelUnavailable, match="your own file"):
        store.remove(ModelSpec(name="mine", path=mine))
    with pytest.raises(ModelUnavailable, match="o/m is not downloaded"):
        store.remove(spec("o/m"))
    assert mine.read_bytes() == Q4


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        ("o/gated", r"o/gated is gated\. Accept its terms"),
        ("o/absent", "There is no repo o/absent"),
        ("o/m:Q5_K_S", "o/m has no Q5_K_S. It has: Q4_K_M, Q8_0"),
        ("o/pointer", "is a Git LFS pointer"),
        ("o/pickles", "neither a GGUF nor safetensors"),
        ("o/mamba:Q5_K_S", "can't be converted to Q5_K_S. Choose one of F16"),
        ("o/mamba", "o/mamba: .*GGUF repo"),
        ("o/escape", "can't be saved"),
    ],
)
def test_each_refusal_names_its_cause(hub, store, repo, message):
    config = json.dumps({"architectures": ["MambaForCausalLM"], "model_type": "mamba"}).encode()
    hub.gated.add("o/gated")
    hub.repos |= {
        "o/gated": {"m.gguf": Q4},
        "o/pointer": {"m.gguf": b"version https://git-lfs.github.com/spec/v1\n"},
        "o/pickles": {"config.json": config, "pytorch_model.bin": b""},
        "o/mamba": {"config.json": config, "model.safetensors": b"weights"},
        "o/escape": {"../../m.gguf": Q4},
    }
    with pytest.raises(ModelUnavailable, match=message):
        fetch(store, repo)
    assert store.pulled() == []
    assert ("model.safetensors", 0) not in hub.downloads


def test_an_unreachable_hub_is_named(hub, store):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelUnavailable, match=r"o/m can't be downloaded: .*Check the connection"):
        fetch(store, "o/m")


@pytest.mark.parametrize(("text", "message"), [('{"version": 4}', "newer llamaserve"), ('{"vers', "is damaged")])
def test_a_list_that_cannot_be_read_is_never_overwritten(store, text, message):
    store.cache_dir.mkdir()
    store.pulled_list.path.write_text(text)
    assert store.pulled() == []
    with pytest.raises(ModelUnavailable, match=message):
        store.remove(spec("o/m"))
    assert store.pulled_list.path.read_text() == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"", "is empty"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "safetensors"),
        (b"PK\3\4", "not a GGUF"),
    ],
)
def test_a_file_that_is_no_gguf_is_named_for_what_it_is(store, tmp_path, content, message):
    (path := tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(BadModelFile, match=message):
        store.fetch(ModelSpec(name="m", path=path), print)


def test_a_path_must_lead_to_every_part(store, tmp_path):
    (second := tmp_path / "m-00002-of-00002.gguf").write_bytes(Q4)
    for path, message in [
        (tmp_path, "is a folder"),
        (tmp_path / "x.gguf", "does not exist"),
        (second, "all of its parts"),
    ]:
        with pytest.raises(ModelUnavailable, match=message):
            store.fetch(ModelSpec(name="m", path=path), print)
    (first := tmp_path / "m-00001-of-00002.gguf").write_bytes(Q4)
    assert store.fetch(ModelSpec(name="m", path=second), print).weights == (first, second)
