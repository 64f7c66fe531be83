import llama_cpp
import pytest

from llamaserve.core.files import ModelFiles
from llamaserve.core.model.plan import LoadOptions
from llamaserve.llama.loading import model
from llamaserve.llama.loading.header import Header, read_header
from llamaserve.llama.loading.repack import repack_pays
from llamaserve.llama.log import listen
from tests.support.random_models import write_random_model

X86, AMX, ARM = ("AVX2", "AVX512"), ("AVX2", "AMX_INT8"), ("NEON", "DOTPROD")


def header(dense, experts=None):
    """The experts, if there are any, have most of the bytes."""
    types = {"blk.0.attn_q.weight": dense} | ({"blk.0.ffn_up_exps.weight": experts} if experts else {})
    sizes = {name: 10 if "exps" in name else 1 for name in types}
    return Header({}, sizes, {name: getattr(llama_cpp, f"GGML_TYPE_{kind}") for name, kind in types.items()}, 11)


@pytest.mark.parametrize(
    ("types", "features", "has_our_kernels", "pays"),
    [
        (["Q4_K"], X86, False, False),
        (["Q4_K"], X86, True, False),
        (["Q4_0"], X86, False, True),
        (["Q4_0"], X86, True, False),
        (["IQ4_NL"], X86, True, True),
        (["Q4_0", "Q4_0"], X86, True, True),
        (["Q4_K", "MXFP4"], X86, True, True),
        (["Q4_0", "Q4_K"], X86, False, False),
        (["Q4_K"], AMX, True, True),
        (["Q4_K"], ARM, True, True),
    ],
)
def test_the_choice_goes_by_type_and_processor(types, features, has_our_kernels, pays):
    assert repack_pays(header(*types), features, has_our_kernels=has_our_kernels) == pays


@pytest.mark.parametrize(
    ("huge_pages", "fits", "buffer"), [(True, True, "CPU"), (True, False, "CPU_Mapped"), (False, True, "CPU_Mapped")]
)
def test_weights_that_fit_are_copied_where_that_gives_them_huge_pages(tmp_path, monkeypatch, huge_pages, fits, buffer):
    monkeypatch.setattr(model, "has_huge_pages", lambda: huge_pages)
    monkeypatch.setattr(model, "engine_features", lambda: X86)
    files = ModelFiles.of(write_random_model(tmp_path / "m.gguf", "llama"))
    options = LoadOptions(files=files, context=512, repack=fits)
    with listen() as log, model.open_model(options, read_header(files)):
        assert {found[1] for found in log.find(r"\w+: +(\S+) model buffer")} == {buffer}
