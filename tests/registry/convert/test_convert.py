import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.convert import convert
from tests.support.checkpoints import llama_repo

pytestmark = pytest.mark.slow

CONVERT = """
import os, sys
from pathlib import Path
from llamaserve.registry.convert import convert
{before}
convert(Path(sys.argv[1]), Path(sys.argv[2]), "Q8_0", {on_progress})
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return llama_repo(width=256).write(tmp_path_factory.mktemp("repo"))


def convert_in_process(source, target, before="", on_progress="lambda _: None"):
    script = CONVERT.format(before=before, on_progress=on_progress)
    return subprocess.run([sys.executable, "-c", script, source, target], capture_output=True, text=True, check=False)


def contents(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")


@pytest.mark.parametrize(("quant", "error"), [("F16", 0), ("Q8_0", 0.002), ("Q4_0", 0.03), ("Q4_K_M", 0.03)])
def test_each_quant_holds_the_weights(tmp_path, source, quant, error):
    progress = []
    convert(source, tmp_path / "model.gguf", quant, progress.append)
    stored = next(t for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors if t.name == "blk.0.ffn_up.weight")
    original = llama_repo(width=256).weights["model.layers.0.mlp.up_proj.weight"]
    assert stored.tensor_type.name == quant.removesuffix("_M")
    assert np.abs(gguf.dequantize(stored.data, stored.tensor_type) - original).max() <= error
    assert progress == sorted(progress)
    assert progress[-1] == 1
    assert contents(tmp_path) == ["model.gguf"]


def test_a_kill_leaves_no_model_and_the_next_run_tidies_up(tmp_path, source):
    target = tmp_path / "model.gguf"
    assert convert_in_process(source, target, on_progress="lambda done: done > 0.2 and os._exit(9)").returncode == 9
    assert contents(tmp_path) == ["f16.part"]
    convert(source, target, "F16")
    assert contents(tmp_path) == ["model.gguf"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
def test_a_write_that_fails_says_so_and_leaves_nothing(tmp_path, source):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    failed = convert_in_process(source, tmp_path / "model.gguf", before=limit)
    assert "Can't write the converted model" in failed.stderr
    assert "LLAMASERVE_CACHE_DIR" in failed.stderr
    assert contents(tmp_path) == []


def test_a_folder_that_cannot_be_made_is_named(tmp_path, source):
    (tmp_path / "file").touch()
    with pytest.raises(ModelUnavailable, match=r"Can't write .*model\.gguf"):
        convert(source, tmp_path / "file" / "model.gguf", "F16")


def test_of_two_callers_one_does_the_work(tmp_path, source):
    progress = [[], []]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda seen: convert(source, tmp_path / "model.gguf", "F16", seen.append), progress))
    assert sorted(map(bool, progress)) == [False, True]
    assert (tmp_path / "model.gguf").read_bytes() == llama_repo(width=256).convert(tmp_path / "alone").read_bytes()


def test_the_front_imports_nothing_heavy():
    script = "import sys, llamaserve.cli.server; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "gguf", "llama_cpp", "huggingface_hub", "llamaserve.registry.convert.config"} & set(imported)
