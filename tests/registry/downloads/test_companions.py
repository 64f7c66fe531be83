import json
from collections import Counter
from pathlib import Path

import gguf
import openai
import pytest

from llamaserve.core.errors import BadModelFile, ModelUnavailable
from llamaserve.core.model.spec import ModelSpec
from llamaserve.registry.catalog.folders import scan_folder
from llamaserve.registry.downloads.companions import beside, choose_companion
from llamaserve.registry.downloads.store import ModelStore
from tests.support.heads import write_gemma4, write_gemma4_head, write_ring, write_ring_head
from tests.support.hub import stand_in_hub
from tests.support.metadata import with_metadata
from tests.support.projectors import data_url, noise, write_projector, write_seeing_model
from tests.support.server import llamaserve, serve


def write_header(path, width=64, name=None, kind=None):
    """`kind` is a projector's type or a model's architecture."""
    path.parent.mkdir(exist_ok=True)
    if "mmproj" in path.name:
        return write_projector(path, kind or "gemma3", width=width, name=name)
    out = gguf.GGUFWriter(path, kind or "llama")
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
        # A word of the file names differs.
        ("heron-2b-it-q4_0", ["mmproj-model-f16-2B"], True),
        ("heron-2b-it-q4_0", ["osprey-7b", "mmproj-model-f16-2B"], True),
        ("heron-2b-it-q4_0", ["osprey-2b", "mmproj-model-f16-2B"], False),
        ("heron-7b", ["mmproj-heron-2b"], False),
        ("gemma-3-4b-it-qat-Q4_0", ["llama", "mmproj-google_gemma-3-4b-it-f16"], True),
        ("Huihui-Qwen3.5-4B-abliterated.Q4_K_M", ["Qwen3.5-4B.mmproj-f16"], True),
        ("model", ["mmproj-eye-F16"], True),
        ("eye", ["mmproj/mmproj-F16"], True),
        # The metadata decides.
        (("mine", 64, "Eye 2B"), [("mmproj-other", 64, "Eye 2B Instruct")], True),
        (("heron", 64, "Heron"), [("mmproj-F16", 64, "Osprey")], False),
        (("heron", 64, "Heron"), [("mmproj-heron-F16", 64, "Osprey")], False),
        (("Qwen3.5-4B", 64, "Qwen3.5-4B"), [("mmproj-F16", 64, "Qwen3-VL-4B-Instruct")], False),
        (("Qwen_Qwen3.5-4B", 64, "Qwen3.5-4B"), [("mmproj-F16", 64, "Qwen3-VL-4B-Instruct")], False),
        (("qwen", 64, "Qwen3.5-4B"), [("mmproj-F16", 64, "Qwen3.5 4B")], True),
        (("heron", 64, "Heron", "gemma3"), [("mmproj-F16", 64, "Gemma 3 4b It")], True),
        (("heron", 64, "Heron", "qwen35"), [("mmproj-F16", 64, None, "gemma3")], False),
        (("heron", 64, "Heron", "gemma4"), [("mmproj-F16", 64, None, "gemma3")], False),
        (("heron", 64, "Heron", "qwen3"), [("mmproj-F16", 64, None, "qwen2vl_merger")], False),
        ("heron", [("mmproj-F16", 64, "Merged_Model")], True),
        ("heron", [("mmproj-F16", 64, "c0ffee" * 6 + "abcd")], True),
        ("llava-v1.5-7b", [("mmproj-model-f16", 64, "openai/clip-vit-large-patch14-336")], True),
    ],
)
def test_a_projector_in_a_folder_is_paired_only_with_its_own_model(tmp_path, model, others, pairs):
    files = [(each,) if isinstance(each, str) else each for each in (model, *others)]
    paths = [write_header(tmp_path / f"{name}.gguf", *facts) for name, *facts in files]
    assert beside("projector", paths[0]) == (paths[-1] if pairs else None)


def test_a_projector_is_known_without_mmproj_in_its_name(tmp_path):
    projector = write_projector(tmp_path / "vision.gguf")
    assert beside("projector", write_header(tmp_path / "eye.gguf")) == projector


@pytest.mark.parametrize(
    ("model", "head", "pairs"),
    [
        ("wren-4b-it-Q4_K_M", "MTP/mtp-wren-4b-it-Q8_0", True),
        ("Q4_K_M/wren-4b-it-Q4_K_M", "MTP/wren-4b-it-Q8_0-MTP", True),
        ("wren-4b-it-qat-Q4_0", "mtp-wren-4b-it", True),
        ("wren-4b-it-Q4_K_M", "wren-4b-it-assistant-F16", True),
        ("wren-4b-it-Q4_K_M", "mtp-wren-9b-it", False),
    ],
)
@pytest.mark.parametrize("writers", [(write_gemma4, write_gemma4_head), (write_ring, write_ring_head)])
def test_a_head_in_a_folder_is_paired_only_with_its_own_model(tmp_path, writers, model, head, pairs):
    paths = [tmp_path / f"{name}.gguf" for name in (model, head)]
    for write, path in zip(writers, paths, strict=True):
        path.parent.mkdir(exist_ok=True)
        write(path)
    assert beside("head", paths[0]) == (paths[1] if pairs else None)


@pytest.mark.parametrize(("write", "head"), [(write_ring, "mtp-wren.gguf"), (write_gemma4, "mtp-osprey.gguf")])
def test_a_head_of_another_architecture_or_family_is_passed_over(tmp_path, write, head):
    write_gemma4_head(tmp_path / head)
    write(tmp_path / "wren.gguf")
    assert beside("head", tmp_path / "wren.gguf") is None


@pytest.mark.slow
def test_a_head_in_its_own_subfolder_is_in_the_plan(tmp_path):
    (tmp_path / "MTP").mkdir()
    write_gemma4(tmp_path / "wren-4b-it-Q4_K_M.gguf")
    write_gemma4_head(tmp_path / "MTP/mtp-wren-4b-it-Q8_0.gguf")
    assert "drafter" in llamaserve("show", str(tmp_path / "wren-4b-it-Q4_K_M.gguf")).stdout


def test_a_folder_lists_only_what_can_answer(tmp_path):
    models = [tmp_path / f"{name}.gguf" for name in ("draft-wren", "mtp-tuned", "wren")]
    write_gemma4(models[0])
    write_ring(models[1])
    write_gemma4(models[2])
    write_gemma4_head(tmp_path / "small.gguf")
    write_ring_head(tmp_path / "tuned-next.gguf")
    write_projector(tmp_path / "vision.gguf")
    write_header(tmp_path / "happy.gguf", kind="controlvector")
    for kind in ("imatrix", "adapter"):
        with with_metadata({"general.type": kind}):
            write_header(tmp_path / f"wren-{kind[0]}.gguf")
    assert scan_folder(tmp_path) == models


def test_a_folder_is_read_once_for_all_its_models(tmp_path, monkeypatch):
    models = [write_header(tmp_path / f"model-{index}.gguf", width=128) for index in range(99)]
    models.append(write_header(tmp_path / "eye.gguf"))
    projector = write_header(tmp_path / "mmproj-F16.gguf")
    reads = Counter()

    def count(name):
        original = getattr(Path, name)
        monkeypatch.setattr(Path, name, lambda *args, **options: reads.update([name]) or original(*args, **options))

    for name in ("open", "stat"):
        count(name)
    store = ModelStore(tmp_path / "cache")
    found = [store.files_if_weights_exist(ModelSpec(name=path.stem, path=path)).projector for path in models]
    assert [files.path for files in found if files] == [projector] and found[-1]
    assert reads["open"] == len(models) + 1
    assert reads["stat"] < 30 * len(models)  # a look at each pair of models takes over 100 for each


@pytest.mark.slow
def test_a_picture_is_read_by_a_projector_of_another_name_and_refused_for_another_family_s(tmp_path):
    heron, osprey = (write_seeing_model(tmp_path / name, "gemma3") for name in ("heron", "osprey"))
    heron.with_name("mmproj-F32.gguf").rename(heron.with_name("mmproj-model-f16-2B.gguf"))
    write_projector(osprey.with_name("mmproj-F32.gguf"), name="Qwen2.5 VL")
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": data_url(noise(1))}]}]
    with serve(tmp_path, {"heron": heron.rename(heron.with_name("heron-2b-it-q4_0.gguf")), "osprey": osprey}) as server:
        reply = server.openai.chat.completions.create(model="heron", messages=messages, max_tokens=1)
        assert reply.usage.prompt_tokens > 16
        with pytest.raises(openai.BadRequestError, match=r"mmproj-F32\.gguf lies beside it.*name it with `projector:`"):
            server.openai.chat.completions.create(model="osprey", messages=messages, max_tokens=1)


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
        (["a-2B-Q4_0", "b-2B-Q4_0", "mmproj-b-2B-it-f16"], False),
        (["b-2B-Q4_0", "a-2B-Q4_0", "mmproj-a-2B-it-f16", "mmproj-b-2B-it-f16"], True),
        (["a/a-Q4_0", "b/b-Q4_0", "b/mmproj-f16"], False),
    ],
)
def test_a_repo_s_projector(files, pairs):
    files = [f"{name}.gguf" for name in files]
    assert choose_companion("projector", files[0], files) == (files[-1] if pairs else None)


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
    del contents["listings"], contents["models"]["o/eye"]["companions"], contents["models"]["o/eye"]["is_checked"]
    store.pulled_list.path.write_text(json.dumps(contents))


@pytest.mark.slow
def test_it_is_pulled_listed_planned_and_removed_with_its_model(hub, store, tmp_path):
    files = store.fetch(EYE, quietly)
    assert [name for name, _ in hub.downloads] == ["eye-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert store.files_if_weights_exist(EYE) == files and store.files_if_weights_exist(BLINDFOLDED).projector is None
    assert "with projector" in llamaserve("list").stdout
    shown = json.loads(llamaserve("show", "o/eye", "--json", "--vram", "8GiB").stdout)
    assert shown["settings"]["projector"]["value"] == str(files.projector.path)
    assert shown["memory"]["projector_device"] == "GPU"
    assert store.remove(EYE).freed >= files.size
    assert not list(tmp_path.glob("hf/hub/models--*"))


@pytest.mark.slow
def test_a_model_on_disk_works_offline_without_it_and_pull_brings_it(hub, store, monkeypatch):
    pull_as_the_first_release(store)
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert store.fetch(EYE, quietly).projector is None
        result = llamaserve("pull", "o/eye")
        assert result.returncode == 0 and "could not be asked for a projector" in result.stderr
    assert llamaserve("pull", "o/eye").returncode == 0
    assert store.files_if_weights_exist(EYE).projector


@pytest.mark.parametrize("pulled_before", [False, True])
@pytest.mark.slow
def test_the_first_picture_brings_it(hub, store, tmp_path, pulled_before):
    def ask(*content):
        messages = [{"role": "user", "content": [{"type": "text", "text": "Hm"}, *content]}]
        return server.openai.chat.completions.create(model="eye", messages=messages, max_tokens=1).usage.prompt_tokens

    with serve(tmp_path, {"eye": {"hf": "o/eye"}}) as server:
        if pulled_before:
            pull_as_the_first_release(store)
            assert ask() and len(hub.downloads) == 1
        assert ask({"type": "image_url", "image_url": data_url(noise(1))}) > ask() + 16


@pytest.mark.parametrize(("others", "pairs"), [([], True), (["osprey-Q4_K_M.gguf"], False)])
def test_a_repo_s_projector_is_refused_if_its_metadata_names_the_repo_s_other_model(
    hub, store, tmp_path, others, pairs
):
    hub.repos["o/eye"] |= dict.fromkeys(others, b"GGUF")
    hub.repos["o/eye"]["mmproj-F16.gguf"] = write_projector(tmp_path / "p.gguf", name="Osprey").read_bytes()
    assert bool(store.fetch(ModelSpec(name="eye", hf="o/eye:eye-Q4_K_M.gguf"), quietly).projector) == pairs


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
