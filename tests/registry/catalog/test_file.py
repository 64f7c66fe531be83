import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import Rope
from llamaserve.core.sampling import Sampling
from llamaserve.registry.catalog.entry import KEYS, SYNONYMS
from llamaserve.registry.catalog.file import parse_catalog, read_catalog
from tests.support.properties import seeded

PATH = Path("/home/me/models.yaml").absolute()
CLEAN = """\
default: qwen
defaults: {idle_unload: 600, sampling: {top_k: 20}}
models:
  qwen:
    path: ./qwén.gguf
    aliases: [gpt-4o-mini]
    context: 8192
    rope: {scaling: yarn, factor: 4, base: 1000000}
    gpu_layers: all
    gpu_memory: 6GiB
    template: chatml
    stop: ["###"]
    loop_guard: false
    sampling: {temperature: 0.7}
    speculation: "off"
  small:
    hf: o/m:Q4_K_M
"""


def models(text):
    return parse_catalog(text if isinstance(text, bytes) else text.encode(), PATH).models


def values(text):
    return {name: spec.model_dump(exclude={"origins"}) for name, spec in models(text).items()}


def entry(*lines):
    """The lines start at line 4."""
    return "models:\n  m:\n    path: m.gguf\n" + "".join(f"    {line}\n" for line in lines)


def test_an_entry_gets_its_values_and_the_defaults_each_with_its_line():
    qwen = models(CLEAN)["qwen"]
    assert qwen.path == PATH.with_name("qwén.gguf")
    assert (qwen.context, qwen.gpu_layers, qwen.gpu_memory, qwen.idle_unload) == (8192, "all", 6 * 2**30, 600)
    assert (qwen.template, qwen.stop, qwen.loop_guard, qwen.speculation) == ("chatml", ("###",), False, "off")
    assert qwen.rope == Rope(scaling="yarn", factor=4, base=1e6)
    assert qwen.sampling == Sampling(temperature=0.7, top_k=20)
    assert qwen.sampling.model_fields_set == {"temperature", "top_k"}
    assert [qwen.origins[key] for key in ("sampling.top_k", "rope.base")] == [f"{PATH}:2", f"{PATH}:8"]
    assert "parallel" not in qwen.origins


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editors_file_reads_the_same(encoding, newline):
    assert models(CLEAN.replace("\n", newline).encode(encoding)) == models(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("8192", "8k"),
        ("8192", '"8192"'),
        ("8192", "8,192"),
        ("context: 8192", "n_ctx: 8K"),
        ("context: 8192", "context: 8k\n    n_ctx: 8192"),
        ("1000000", "1e6"),
        ("1000000", "1_000_000"),
        (", base: 1000000}", "}\n    rope_freq_base: 1e6"),
        ("factor: 4, base: 1000000}", "base: 1e6}\n    rope_freq_scale: 0.25"),
        ("1000000}", "1000000}\n    rope_freq_scale: 0.25"),
        ("yarn", "YaRN"),
        (": all", ": ALL"),
        ("gpu_layers: all", "n_gpu_layers: -1"),
        ("6GiB", "6 gib"),
        ("600", "10m"),
        ("chatml", "ChatML"),
        ('"off"', "off"),
        ('"off"', "False"),
        ("false", "off"),
        ("false", "No"),
        ('["###"]', '"###"'),
        ('["###"]', '\n      - "###"\n      -'),
        ("[gpt-4o-mini]", "gpt-4o-mini"),
        ("./qwén", ".\\qwén"),
        ("Q4_K_M", "q4_k_m"),
        ("o/m", "https://huggingface.co/o/m"),
        ("Q4_K_M", "Q4_K_M\n    path:\n    context: ~\n    stop: null\n    rope:\n    template: ''\n    idle_unload:"),
        ("Q4_K_M", "Q4_K_M\n    max_tokens: -1\n    n_ctx: 0\n    rope_freq_base: 0.0"),
        ("default: qwen", "---\nversion: 1\nfolders:"),
        ("Q4_K_M", "Q4_K_M\n---"),
        ("context: 8192", "context:\t8192\t# tabs"),
        ("o/m:Q4_K_M", "&a o/m:Q4_K_M\nx-again: &a b"),
    ],
)
def test_what_people_type_gives_the_clean_files_result(clean, typed):
    assert clean in CLEAN
    assert values(CLEAN.replace(clean, typed)) == values(CLEAN)


def test_anchors_share_keys_and_an_entrys_own_win():
    shared = models(
        "x-long: &long {context: 32k}\n"
        "x-common: &common {context: 4k, parallel: 2}\n"
        "models:\n"
        "  a: &a {<<: [*long, *common], path: a.gguf}\n"
        "  b: {<<: *a, parallel: 1}\n"
    )
    assert [(spec.context, spec.parallel) for spec in shared.values()] == [(32768, 2), (32768, 1)]


def test_an_empty_file_lists_nothing():
    assert models("# nothing yet\n") == {}


def test_text_stays_as_typed():
    spec = models("models:\n  1.10:\n    path: ~/My Models/m.gguf\n    stop: [no, 007, 1e6, ~, ' A ']")["1.10"]
    assert spec.path == Path.home() / "My Models/m.gguf"
    assert spec.stop == ("no", "007", "1e6", "~", " A ")


def test_an_entry_can_lift_a_limit_of_the_defaults():
    spec = models("defaults: {idle_unload: 5m, n_ctx: 4k}\n" + entry("idle_unload: never", "context: auto"))["m"]
    assert (spec.idle_unload, spec.context) == (None, "auto")


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (entry("contxt: 8k"), 4, "Unknown key 'contxt' in 'm'. Did you mean 'context'?"),
        (entry("colour:"), 4, "Unknown key 'colour'"),
        (entry("temperature: 0.5"), 4, "It belongs under `sampling:`"),
        (entry("rope:", "  factr: 4"), 5, "'rope.factr' in 'm'. Did you mean 'factor'?"),
        (entry("name: x"), 4, "Unknown key 'name'"),
        ("modles:\n  m: {path: m.gguf}", 1, "Did you mean 'models'?"),
        (entry() + "context: 8k", 4, "It belongs under a model"),
        (entry("context: 8k", "n_ctx: 4096"), 5, f"`n_ctx` disagrees with `context` at {PATH}:4"),
        (entry("rope: {factor: 2}", "rope_freq_scale: 0.25"), 5, "disagrees with `rope.factor`"),
        (entry("context: 8k", "context: 8k"), 5, f"Duplicate key 'context': it is also at {PATH}:4"),
        (entry() + "  m:\n    path: n.gguf", 4, "Duplicate key 'm'"),
        (entry() + "\tcontext: 8k", 4, "has a tab"),
        ("models:\n\tm:\n\t\tpath: m.gguf", 2, "has a tab"),
        ("models:\n\xa0\xa0m: {path: m.gguf}", 2, "special space"),
        ('models:\n  m:\n    path: "C:\\Users\\me\\m.gguf"', 3, "Windows path in single quotes"),
        ('models:\n  m:\n    path: "C:\\models\\m.gguf"', 3, "Windows path in single quotes"),
        ('models:\n  m:\n    path: "C:\\temp\\new.gguf"', 3, "Windows path in single quotes"),
        (entry("# café").encode("cp1252"), 4, "Save the file as UTF-8"),
        (entry("context:\xa08k"), 4, "special space"),
        (entry("template: '{{ messages }}'"), 4, "save the template in a file"),
        (entry("stop: ###"), 4, "A # starts a comment"),
        (entry("stop: “###”"), 4, "curly quotes"),
        (entry("stop: User:"), 4, "in quotes"),
        (entry("stop: ['']"), 4, "at least 1 character"),
        (entry("stop: [a, b", "context: 8k"), 4, "missing colon, quote or bracket"),
        (entry("stop: *end"), 4, "No anchor &end"),
        (entry("stop: !!python/name:os.system x", "context: !x 1"), 5, "as a tag"),
        (entry("context: 0"), 4, "`context` can't be '0': expected greater than or equal to 1, or 'auto'"),
        (entry("context: 4.5"), 4, "a whole number"),
        (entry("context: [1]"), 4, "takes one value"),
        (entry("kv_cache: q8"), 4, "Did you mean 'q8_0'?"),
        (entry("gpu_memory: 6"), 4, "needs its unit, such as 6GiB"),
        (entry("sampling: {temperature: .nan}"), 4, "`sampling.temperature` can't be '.nan'"),
        (entry("rope: {base: inf}"), 4, "finite"),
        (entry("sampling: {temperature: 0,7}"), 4, "a comma ends a value"),
        (entry("rope: yarn"), 4, "such as `scaling: yarn`"),
        (entry("template: chatlm"), 4, "Did you mean 'chatml'?"),
        (entry("rpc: box"), 4, "host:port"),
        (entry("hf: o/m"), 2, "both `path` and `hf`"),
        (entry("aliases: n") + "  n: {hf: o/m}", 5, "'n' already belongs to 'm'"),
        ("models:\n  m:\n", 2, "needs a `path` or an `hf`"),
        ("models:\n  - path: m.gguf", 1, "takes keys and values"),
        ("models:\n  m: {path: 'https://huggingface.co/o/m'}", 2, "goes under `hf`"),
        ("defaults: {hf: o/m}", 1, "can't be in `defaults`"),
        ("version: 2\nnew_key: 1", 1, "reads only `version: 1`"),
        (entry() + "---\nmodels: {}", 5, "second document"),
        (f"```yaml\n{entry()}```", 1, "Remove the lines that start with ```"),
        (entry() + "\x1a", 4, "Remove the control character"),
        ("common: &common {context: 4k}", 1, "must start with `x-`"),
        (entry("context: 8 192"), 4, "such as 4096 or 8k"),
        (entry("idle_unload: 1h30"), 4, "such as 90s, 10m or 1h30m"),
        (entry("gpu_layers: max"), 4, "'auto' or 'all'"),
        (entry("aliases: a, n") + "  n: {hf: o/m}", 5, "'n' already belongs to 'm'"),
        (entry("context: 8k", "sampling:", "  top_p: 3"), 6, "`sampling.top_p` can't be '3'"),
        ("# mine\nm.gguf", 2, "needs a line `models:`"),
        ("models: " + "[" * 1000, 1, "nest"),
        ("models: &itself [*itself]", 1, "nested more than"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_is_reported_with_its_line_and_cause(text, line, cause):
    with pytest.raises(CatalogError) as caught:
        models(text)
    assert caught.value.message.startswith(f"{PATH}:{line}: ")
    assert cause in caught.value.message


@pytest.mark.parametrize("filler", ["\r", " ", "-", "#", "`"])
def test_a_long_run_of_one_character_is_read_in_one_pass(filler):
    with pytest.raises(CatalogError):
        models(filler * 1_000_000 + "\0x")


def test_anchors_that_multiply_are_refused():
    levels = "".join(f"x-{n}: &n{n} [{', '.join([f'*n{n - 1}'] * 9)}]\n" for n in range(1, 30))
    with pytest.raises(CatalogError, match="each use of an anchor"):
        models(f"x-0: &n0 a\n{levels}")


@seeded(300)
@given(
    st.sampled_from([*KEYS, *SYNONYMS]),
    st.text("0123456789e.,-_km~&*[]{}:'\"\\#!|> \t\n", max_size=8) | st.text(max_size=8),
)
def test_any_value_is_taken_or_refused_with_a_line(key, value):
    try:
        assert "m" in models(entry(f"{key}: {value}"))
    except CatalogError as error:
        assert re.match(rf"{re.escape(str(PATH))}:\d+: ", error.message)


def test_a_file_that_is_missing_or_a_model_is_named(tmp_path):
    with pytest.raises(CatalogError, match="can't be read: No such file"):
        read_catalog(tmp_path / "m.gguf")
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(CatalogError, match="a model, not a catalog"):
        read_catalog(tmp_path / "m.gguf")


def test_a_colon_without_its_space_is_named(tmp_path):
    with pytest.raises(CatalogError, match=r"m\.yaml:2: .* Put a space after the colon"):
        parse_catalog(b"models:\n  a: {path: a.gguf, sampling: {temperature:0.7}}", tmp_path / "m.yaml")
