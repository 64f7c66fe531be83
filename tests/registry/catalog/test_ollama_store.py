import os

import httpx
import ollama
import pytest

from llamaserve.core.errors import BadModelFile
from llamaserve.core.files import ModelFiles, file_version
from llamaserve.registry.catalog.other_stores import store_hints
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.convert.lora import convert_adapter
from llamaserve.registry.downloads.store import ModelStore
from llamaserve.registry.planning.planner import Planner
from tests.support.adapters import write_peft_adapter
from tests.support.encoders import rewrite
from tests.support.ollama_stores import (
    MESSAGES,
    SYSTEM,
    by_hand,
    by_ollama,
    list_of,
    manifest_of,
    write_model,
    write_v2,
)
from tests.support.puppet import Puppet
from tests.support.random_models import write_random_model
from tests.support.scripts import chatml
from tests.support.server import serve

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("write", [by_hand, by_ollama])
@pytest.mark.slow
def test_a_created_model_answers_under_its_name_with_its_modelfile_in_force(tmp_path, write):
    base, adapter, store = write_random_model(tmp_path / "base.gguf", "llama"), tmp_path / "a.gguf", tmp_path / "store"
    convert_adapter(write_peft_adapter(tmp_path / "peft", base), base, adapter)
    write(store, base, adapter)
    before = {path: file_version(path) for path in store.rglob("*")}
    with serve(tmp_path, {"twin": {"path": base, "adapters": str(adapter)}}) as server:
        server.catalog.write_text(server.catalog.read_text() + "folders: [store]")
        client = ollama.Client(server.url)
        assert [model.model for model in client.list().models] == ["twin", "pirate:latest", "team/plain:v1"]
        spelled_out = [{"role": "system", "content": SYSTEM}, *MESSAGES, *HI]
        twin = client.chat("twin", spelled_out, options={"temperature": 0, "num_predict": 12})
        pirate = client.chat("pirate", HI)
        assert (pirate.message, pirate.prompt_eval_count) == (twin.message, twin.prompt_eval_count)
        assert (pirate.eval_count, client.show("pirate").modelinfo["llama.context_length"]) == (12, 1024)
        with pytest.raises(ollama.ResponseError, match="only what llamaserve downloaded"):
            client.delete("pirate")
    assert {path: file_version(path) for path in store.rglob("*")} == before


def test_odd_models_are_named_or_left_out_and_a_new_one_is_noticed(tmp_path, caplog):
    store = tmp_path / ".ollama/models"
    write_model(
        store,
        "hf.co/owner/repo/Q4_0",
        model="GGUF",
        projector="eyes",
        params={"tfs_z": 2, "top_p": 7, "num_predict": -1},
    )
    write_model(store, "registry.ollama.ai/library/cloud/latest", params={})
    (store / "manifests/registry.ollama.ai/library/cloud/cut").write_text('{"layers": [')
    (catalog := tmp_path / "models.yaml").write_text("folders: .ollama")
    source = CatalogSource(catalog, ModelStore(tmp_path / "cache"))
    (spec,) = source.current().models.values()
    assert (spec.name, spec.projector.read_text(), spec.max_tokens) == ("hf.co/owner/repo:Q4_0", "eyes", None)
    assert ["tfs_z" in spec.notices[0].message, "top_p" in spec.notices[1].message] == [True, True]
    assert "cloud:cut is left out" in caplog.text
    write_model(store, "registry.ollama.ai/library/new/latest", model="GGUF")
    assert source.current().find("new").name == "new:latest"


def open_store(tmp_path):
    (catalog := tmp_path / "models.yaml").write_text("folders: store")
    return CatalogSource(catalog, ModelStore(tmp_path / "cache"))


def weights(source):
    return {name: spec.path.read_text() for name, spec in source.current().models.items()}


def test_the_newer_tree_is_read_alone_and_the_manifest_for_llama_cpp_comes_first(tmp_path, caplog):
    store = tmp_path / "store"
    standard, own = manifest_of(store, model="standard", system=SYSTEM), manifest_of(store, model="own")
    mlx = manifest_of(store, tensor="safetensors")
    manifests = {
        "ollama.com/library/made/latest": standard,
        "ollama.com/library/both/4b": list_of(store, mlx=mlx, ggml=own, llamacpp=standard),
        "ollama.com/library/half/4b": list_of(store, llamacpp=None, ggml=own),
        "ollama.com/team/inline/v1": {"manifests": [own | {"runner": "ggml"}, standard | {"runner": "llamacpp"}]},
        "localhost%3A5000/team/private/v1": standard,
        "ollama.com/library/gemma4/mlx": list_of(store, mlx=mlx, llamacpp=None),
        "ollama.com/library/apple/latest": mlx,
    }
    for name, manifest in manifests.items():
        write_v2(store, name, manifest)
    source = open_store(tmp_path)
    names = "made:latest", "both:4b", "team/inline:v1", "localhost:5000/team/private:v1"
    assert weights(source) == dict.fromkeys(names, "standard") | {"half:4b": "own"}
    assert source.current().find("https://ollama.com/library/both:4b").system == SYSTEM
    assert "gemma4:mlx is left out: it has no GGUF. `llamaserve search gemma 4` finds one" in caplog.text
    assert "apple:latest is left out: it has no GGUF" in caplog.text


def test_the_newer_tree_wins_over_the_older_while_its_link_holds(tmp_path):
    store = tmp_path / "store"
    write_model(store, "registry.ollama.ai/library/m/latest", model="own")
    source = open_store(tmp_path)
    assert weights(source) == {"m:latest": "own"}
    write_model(store, f"registry.ollama.ai/library/llamacpp/{'a' * 64}", model="standard")
    blob = write_v2(store, "ollama.com/library/m/latest", list_of(store, llamacpp=manifest_of(store, model="standard")))
    assert weights(source) == {"m:latest": "standard"}
    if os.name != "nt":
        blob.unlink()  # as an older Ollama does when it starts
        assert weights(source) == {"m:latest": "own"}


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"architecture": "gptoss"}, {"tensors": {"v.patch_embd.weight": [1.0]}}])
def test_a_blob_in_ollama_s_own_format_is_not_called_corrupt(tmp_path, change):
    packed = rewrite(write_random_model(tmp_path / "base.gguf", "llama"), **change)
    write_model(tmp_path / "store", "registry.ollama.ai/library/m/latest", model=packed)
    planner = Planner(tmp_path / "cache")
    with pytest.raises(BadModelFile, match=r"a format of its own.*llamaserve search") as refusal:
        planner.describe(ModelFiles.of(open_store(tmp_path).current().find("m").path))
    assert "corrupt" not in refusal.value.message
    with pytest.raises(BadModelFile, match="corrupt"):
        planner.describe(ModelFiles.of(packed))


def test_stores_that_are_not_listed_are_pointed_out(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    write_model(tmp_path / ".ollama/models", "registry.ollama.ai/library/m/latest", model="GGUF")
    (studio := tmp_path / ".lmstudio/models").mkdir(parents=True)
    (studio / "m.gguf").write_bytes(b"GGUF")

    def hints(*listed):
        return [hint for hint in store_hints(listed) if str(tmp_path) in hint]

    assert [hint.split(" has 1 model")[0] for hint in hints()] == ["Ollama", "LM Studio"]
    (hint,) = hints(tmp_path / ".ollama")
    assert hint.endswith(f"folders: ['{studio}']")


@pytest.mark.slow
def test_ollamas_template_names_the_format_of_a_file_that_has_none(tmp_path):
    Puppet(["Yes"], None, ["<|im_start|>"], eos="<|im_end|>").write(bare := tmp_path / "bare.gguf")
    chatml("Yes").write(own := tmp_path / "own.gguf")
    stored = {
        "chatml": (bare, "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n"),
        "mistral": (bare, "[INST] {{ if .System }}{{ .System }} {{ end }}{{ .Prompt }} [/INST]"),
        "base": (bare, "{{ .Prompt }}"),
        "rare": (bare, "<human>{{ .Prompt }}<robot>"),
        "own": (own, "[INST] {{ .Prompt }} [/INST]"),
    }
    for name, (model, template) in stored.items():
        write_model(tmp_path / "store", f"registry.ollama.ai/library/{name}/latest", model=model, template=template)
    with serve(tmp_path, {}) as server:
        server.catalog.write_text("folders: [store]")
        replies = {
            name: httpx.post(f"{server.url}/apply-template", json={"model": name, "messages": HI}, timeout=120).json()
            for name in stored
        }
    assert replies["chatml"] == replies["own"] == {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}
    assert replies["mistral"]["prompt"].endswith("[INST] Hi [/INST]")
    assert replies["base"]["prompt"].endswith("User: Hi\nAssistant:")
    assert "`template:`" in replies["rare"]["error"]["message"]
