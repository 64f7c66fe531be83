import json

import gguf
import pytest

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.downloads.companions import beside, in_repo
from llamaserve.registry.downloads.store import ModelStore
from tests.support.hub import stand_in_hub
from tests.support.projectors import data_url, noise, write_projector, write_seeing_model
from tests.support.server import llamaserve, serve


def write_header(path, width=64, name=None):
    path.parent.mkdir(exist_ok=True)
    if "mmproj" in path.name:
        return write_projector(path, width=width, name=name)
    out = gguf.GGUFWriter(path, "llama")
    out.add_name(name or "Unnamed")
    out.add_tags(["a", "b"])
    out.add_embedding_length(width)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path


# The model, the other files of its folder, and whether the last of them is its projector.
@pytest.mark.parametrize(
    ("model", "others", "pairs"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL", ["Qwen3.5-4B-Q8_0", "mmproj-F32", "mmproj-BF16", "mmproj-F16"], True),
        ("gemma-3-4b-it-Q4_K_M", ["mmproj-model-f16"], True),
        ("google_gemma-3-4b-it-IQ4_XS", ["llama-Q4_0", "mmproj-google_gemma-3-4b-it-f16"], True),
        ("Eye-2B.i1-Q4_K_M", ["mmproj-F16", "Eye-2B.mmproj-Q8_0"], True),
        ("eye-00001-of-00002", ["eye-00002-of-00002", "eye-mmproj"], True),
        ("Q8_0/eye-Q8_0", ["mmproj-F16"], True),
        ("eye", [("llama", 128), "mmproj-F16"], True),
        (("eye", 64, "Eye 2B"), ["llama", ("mmproj-F16", 64, "eye-2b")], True),
        ("llama", [("eye", 64, "Eye 2B"), ("mmproj-F16", 64, "eye-2b")], False),
        ("llama", ["eye", "mmproj-F16"], False),
        ("llama", ["eye", "mmproj-eye-F16"], False),
        ("llama", ["mmproj-eye-F16"], False),
        ("eye-2B", ["eye-2B-Instruct", "mmproj-eye-2B-Instruct-F16"], False),
        ("eye", [("mmproj-F16", 128)], False),
        ("other/eye", ["mmproj-F16"], False),
    ],
)
def test_a_projector_in_a_folder_is_paired_only_with_its_own_model(tmp_path, model, others, pairs):
    files = [(each,) if isinstance(each, str) else each for each in (model, *others)]
    paths = [write_header(tmp_path / f"{name}.gguf", *facts) for name, *facts in files]
    assert beside("projector", paths[0]) == (paths[-1] if pairs else None)


@pytest.mark.parametrize("content", [b"", b"GGUF" + bytes(range(256)), b"GGUF" + b"\xff" * 99])
def test_a_file_that_is_only_named_like_a_projector_is_passed_over(tmp_path, content):
    (tmp_path / "mmproj-F16.gguf").write_bytes(content)
    assert beside("projector", write_header(tmp_path / "eye.gguf")) is None


@pytest.mark.parametrize(
    ("files", "pairs"),
    [
        (["Q4_K_M/m-Q4_K_M", "m-Made-Up-Quant", "mmproj-BF16", "mmproj-F16"], True),
        (["tuned-Q4_K_M", "mmproj-base-f16"], True),
        (["a-Q4_0", "b-Q4_0", "mmproj-b-f16", "mmproj-a-Q8_0"], True),
        (["a/a-Q4_0", "b/mmproj-f16", "a/mmproj-f16"], True),
        (["a-Q4_0", "b-Q4_0", "mmproj-b-f16"], False),
        (["a/a-Q4_0", "b/b-Q4_0", "b/mmproj-f16"], False),
    ],
)
def test_a_repo_s_projector(files, pairs):
    files = [f"{name}.gguf" for name in files]
    assert in_repo("projector", files[0], files) == (files[-1] if pairs else None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = write_seeing_model(tmp_path / "made", "gemma3")
    with stand_in_hub(tmp_path / "hf", monkeypatch) as hub:
        projector = model.with_name("mmproj-F32.gguf").read_bytes()
        hub.repos["o/eye"] = {
            "eye-Q4_K_M.gguf": model.read_bytes(),
            "mmproj-F16.gguf": projector,
            "mmproj-F32.gguf": b"",
        }
        yield hub


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "cache")


EYE = ModelSpec(name="eye", hf="o/eye")
BLINDFOLDED = EYE.model_copy(update={"projector": "none"})


def quietly(_stage, _done):
    pass


def pull_as_the_first_release(store):
    store.fetch(BLINDFOLDED, quietly)
    contents = json.loads(store.pulled_list.path.read_bytes()) | {"version": 1}
    del contents["models"]["o/eye"]["companions"]
    store.pulled_list.path.write_text(json.dumps(contents))


def test_it_is_pulled_listed_planned_and_removed_with_its_model(hub, store, tmp_path):
    files = store.fetch(EYE, quietly)
    assert [name for name, _ in hub.downloads] == ["eye-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert store.local_files(EYE) == files and store.local_files(BLINDFOLDED).projector is None
    assert "with projector" in llamaserve("list").stdout
    shown = json.loads(llamaserve("show", "o/eye", "--json", "--vram", "8GiB").stdout)
    assert shown["settings"]["projector"]["value"] == str(files.projector.path)
    assert shown["memory"]["projector_device"] == "GPU"
    assert store.remove(EYE).freed >= files.size
    assert not list(tmp_path.glob("hf/hub/models--*"))


def test_a_model_on_disk_works_offline_without_it_and_pull_brings_it(hub, store, monkeypatch):
    pull_as_the_first_release(store)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert store.fetch(EYE, quietly).projector is None
        result = llamaserve("pull", "o/eye")
        assert result.returncode == 0 and "could not be asked for a projector" in result.stderr
    assert llamaserve("pull", "o/eye").returncode == 0
    assert store.local_files(EYE).projector


@pytest.mark.parametrize("pulled_before", [False, True])
def test_the_first_picture_brings_it(hub, store, tmp_path, pulled_before):
    def ask(*content):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hm"}, *content]}]
        return server.openai.chat.completions.create(model="eye", messages=messages, max_tokens=1).usage.prompt_tokens

    with serve(tmp_path, {"eye": {"hf": "o/eye"}}) as server:
        if pulled_before:
            pull_as_the_first_release(store)
            assert ask() and len(hub.downloads) == 1
        assert ask({"type": "image_url", "image_url": data_url(noise(1))}) > ask() + 16


def test_a_repo_without_one_is_asked_once(hub, store):
    hub.repos["o/eye"] = {"eye-Q4_K_M.gguf": b"GGUF"}
    store.fetch(EYE, quietly)
    del hub.repos["o/eye"]
    assert store.pull(EYE, quietly).projector is None


def test_a_named_projector_must_be_one(store, tmp_path):
    model = write_header(tmp_path / "eye.gguf")
    with pytest.raises(BadModelFile, match="is not a projector"):
        store.fetch(ModelSpec(name="eye", path=model, projector=model), quietly)
    with pytest.raises(ModelUnavailable, match="does not exist"):
        store.fetch(ModelSpec(name="eye", path=model, projector=tmp_path / "gone.gguf"), quietly)
