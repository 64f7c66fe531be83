import pytest

from llamaserve.registry.repo import RepoRef


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("o/m.v2", "o/m.v2"),
        (" o/m:q4_k_m ", "o/m:Q4_K_M"),
        ("o/m:latest", "o/m"),
        ("hf.co/o/m:Q8_0", "o/m:Q8_0"),
        ("https://huggingface.co/o/m/", "o/m"),
        ("https://huggingface.co/o/m?library=x#usage", "o/m"),
        ("https://huggingface.co/o/m/tree/main", "o/m"),
        ("https://huggingface.co/o/m/tree/main/Q6_K", "o/m:Q6_K"),
        ("https://huggingface.co/o/m/blob/main/config.json", "o/m"),
        ("https://huggingface.co/o/m/resolve/main/a%20b-Q8_0.gguf?download=true", "o/m:a%20b-Q8_0.gguf"),
        ("hf.co/o/m?show_file_info=%3Fa.gguf", "o/m:%3Fa.gguf"),
        ("https://huggingface.co/o/m?show_file_info=m-Q8_0.gguf", "o/m:m-Q8_0.gguf"),
        ("https://huggingface.co/o/m/blob/v1.0/sub/m.gguf", "o/m@v1.0:sub/m.gguf"),
    ],
)
def test_each_way_to_name_a_repo_has_one_spelling(typed, meant):
    assert str(RepoRef.parse(typed)) == meant
    assert RepoRef.parse(meant) == RepoRef.parse(typed)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "m",
        "../m",
        "hf.co/hf.co/m",
        "/o/m",
        "o/m/x",
        "models/m.gguf",
        "https://example.com/o/m",
        "o/m?show_file_info=%00",
    ],
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="owner/repo"):
        RepoRef.parse(text)
