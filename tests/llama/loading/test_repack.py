import llama_cpp
import pytest

from llamaserve.llama.loading.header import Header
from llamaserve.llama.loading.repack import repack_pays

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
