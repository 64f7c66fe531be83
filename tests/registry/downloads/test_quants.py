import pytest

from llamaserve.core.errors import ModelUnavailable
from llamaserve.registry.downloads.quants import choose_gguf
from llamaserve.registry.repo import RepoRef


@pytest.mark.parametrize(
    ("wanted", "chosen", "others"),
    [
        ("", "m-Q4_K_M.gguf", "m-Q4_0.gguf m-Q4_K_S.gguf m-Q4_K_L.gguf m-UD-Q4_K_XL.gguf m-IQ4_XS.gguf m-Q5_K_M.gguf"),
        ("", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf m-Q5_K_M.gguf m-Q8_0.gguf"),
        ("", "m-Q5_K_M.gguf", "m-Q3_K_M.gguf m-Q5_0.gguf m-f16.gguf"),
        ("", "m-Q8_0.gguf", "m-bf16.gguf mmproj-m-Q8_0.gguf mtp-m-Q4_0.gguf imatrix_unsloth.gguf"),
        ("", "gpt-oss-20b-mxfp4.gguf", "eagle3-gpt-oss-20b-Q4_K_M.gguf"),
        ("", "model.gguf", "README.md"),
        ("", "m-Q8_0.gguf", "dspark-m-Q4_K_M.gguf draft/m-Q4_K_M.gguf MTP/m-Q4_K_M.gguf"),
        ("", "m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"),
        (":Q8_K_P", "m-Q8_K_P.gguf", "m-Q8_0.gguf m-Q8_K.gguf"),
        (":apex-mini", "m-APEX-Mini.gguf", "m-APEX-Quality.gguf"),
        (":q4_k_m", "m.q4_k_m.gguf", "m.q4_k.gguf"),
        (":Q4_K", "m_q4_k_imatrix.gguf", "m-Q4_K_M.gguf"),
        (":F16", "model-fp16.gguf", "m-BF16.gguf mmproj-F16.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf", "m-Q4_K_L.gguf"),
        (":UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf", "m-Q4_K_XL.gguf"),
        (":Q8_0", "m-qat-q4_0-Q8_0.gguf", "m-qat-q4_0-Q4_0.gguf"),
        (":Q8_0", "Q8_0/model.gguf", "Q4_0/model.gguf"),
        (":b-Q8_0.gguf", "b-Q8_0.gguf", "a-Q8_0.gguf"),
        (":model.gguf", "model.gguf", "Q4_K_M/model.gguf old/model.gguf"),
        (":Q4_K_M/model.gguf", "Q4_K_M/model.gguf", "model.gguf"),
        (":model.gguf", "Q8_0/model.gguf", "other.gguf"),
        (":Q4_K_M", "longer-name-Q4_K_M.gguf", "old/m-Q4_K_M.gguf"),
    ],
)
def test_the_file_that_was_meant_is_chosen(wanted, chosen, others):
    assert choose_gguf(RepoRef.parse(f"o/m{wanted}"), [*others.split(), chosen]) == [chosen]


def test_a_name_that_several_subfolders_have_is_refused():
    with pytest.raises(ModelUnavailable, match=r"a/m\.gguf, b/m\.gguf\. Name one with its folder"):
        choose_gguf(RepoRef.parse("o/m:m.gguf"), ["b/m.gguf", "a/m.gguf"])


def test_a_split_model_with_a_part_missing_is_refused():
    with pytest.raises(ModelUnavailable, match=r"lacks m-Q8_0-00002-of-00002\.gguf"):
        choose_gguf(RepoRef.parse("o/m"), ["m-Q8_0-00001-of-00002.gguf"])
