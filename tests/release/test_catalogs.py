"""The catalog, and the names that were given to the models in its folders."""

import json
import shutil

import pytest

from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore
from tests.release.stored import ROOT, SAMPLES

DEFAULTS = {"idle_unload": 600, "sampling": {"top_k": 20}}
EXPECTED = {
    "every-key": {
        "path": f"{ROOT}/qwén.gguf",
        "aliases": ["other-name", "team/all"],
        "projector": "none",
        "image_tokens": 1024,
        "adapters": [{"source": f"{ROOT}/style.gguf", "scale": 1}, {"source": f"{ROOT}/pirate-lora", "scale": 0.8}],
        "system": "You are terse.",
        "thinking": "low",
        "template_vars": {"language": "French", "enable_thinking": False},
        "pooling": "last",
        "prefixes": {"query": "query: ", "document": "passage: "},
        "truncate": True,
        "context": 8192,
        "parallel": 2,
        "overflow": "trim",
        "rope": {"scaling": "yarn", "factor": 4, "original_context": 32768, "base": 1_000_000},
        "gpu_layers": "all",
        "gpu_memory": 6 * 2**30,
        "kv_cache": "q4_0",
        "max_tokens": 300,
        "template": "chatml",
        "stop": ["###"],
        "loop_guard": False,
        "sampling": {"temperature": 0.7, "top_k": 20, "mirostat": 2, "dry_sequence_breakers": ["a", "\n"]},
        "speculation": "always",
        "draft": "o/m:Q4_K_M",
        "rpc": ["127.0.0.1:9"],
        "idle_unload": 5400,
    },
    "anchored": {"hf": "o/m:Q4_K_M", "context": 32768, "kv_cache": "q8_0", "idle_unload": None},
    "other-programs": {
        "path": f"{ROOT}/m.gguf",
        "context": 8192,
        "gpu_layers": "all",
        "rope": {"factor": 4, "base": None},
        "projector": f"{ROOT}/eyes.gguf",
        "adapters": [{"source": f"{ROOT}/style.gguf", "scale": 1}],
    },
    "as-typed": {
        "path": f"{ROOT}/m.gguf",
        "aliases": ["a", "b"],
        "context": 8192,
        "gpu_memory": 3 * 2**29,
        "stop": ["[INST]", "\nUser:"],
        "sampling": {"temperature": 0.7, "top_k": 20},
    },
}


@pytest.fixture
def open_catalog(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE", "MODELS"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copy(SAMPLES / "catalog.yaml", tmp_path)
    return lambda: CatalogSource(tmp_path / "catalog.yaml", ModelStore(tmp_path / "cache")).current()


def test_a_catalog_reads_as_it_did(open_catalog, tmp_path):
    def portable(path):
        return f"{ROOT}/{path.relative_to(tmp_path).as_posix()}"

    catalog = open_catalog()
    assert (catalog.default, list(catalog.models)) == ("every-key", list(EXPECTED))
    for name, spec in catalog.models.items():
        values = spec.model_dump(exclude_unset=True, exclude={"name", "origins", "lint_warnings"})
        assert json.loads(json.dumps(values, default=portable)) == DEFAULTS | EXPECTED[name]
        assert spec.lint_warnings == ()


def test_a_model_in_a_folder_keeps_the_name_that_it_was_given(open_catalog, tmp_path):
    for folder in ("found/a", "found/z", "cache"):
        (tmp_path / folder).mkdir(parents=True)
    for folder in ("a", "z"):
        (tmp_path / "found" / folder / "m.gguf").write_bytes(b"GGUF")
    names = (SAMPLES / "folder-names.json").read_text().replace(ROOT, tmp_path.as_posix())
    (tmp_path / "cache/folder-names.json").write_text(names, encoding="utf-8")
    assert open_catalog().find("m").path == tmp_path / "found/z/m.gguf"
