import pytest

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.spec import Adapter
from llamaserve.registry.catalog.file import parse_catalog


@pytest.fixture
def read(tmp_path):
    def read(keys, defaults=""):
        text = f"defaults: {{{defaults}}}\nmodels:\n  m:\n    path: m.gguf\n    {keys}\n"
        return parse_catalog(text.encode(), tmp_path / "models.yaml").models["m"]

    return read


def test_an_adapter_is_a_path_or_a_repo_with_or_without_a_scale(read, tmp_path):
    (tmp_path / "runs").mkdir()
    assert read("lora: a.gguf").adapters == (Adapter(source=tmp_path / "a.gguf"),)
    assert read("adapters: [runs/last, owner/repo, {path: ./b, scale: 0.8}, {hf: 'o/r:F16', scale: -1}]").adapters == (
        Adapter(source=tmp_path / "runs/last"),
        Adapter(source="owner/repo"),
        Adapter(source=tmp_path / "b", scale=0.8),
        Adapter(source="o/r:F16", scale=-1),
    )


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("adapters: {scale: 1}", "needs one `path`"),
        ("adapters: {path: a, scal: 1}", "Did you mean 'scale'"),
        ("adapters: {path: a, scale: much}", "a valid number"),
        ("adapters: {path: a, scale: nan}", "a finite number"),
        ("adapters: [[a]]", "takes keys and values"),
        ("template_vars: French", "takes keys and values"),
        ("thinking: hgih", "Did you mean 'high'"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, keys, complaint):
    with pytest.raises(CatalogError, match=f":5: .*{complaint}"):
        read(keys)


def test_template_variables_have_types_unless_they_are_quoted_and_add_to_the_defaults(read):
    spec = read("template_vars: {a: false, b: 'false', c: 3, d: [1.5, x], e: 007}", "template_vars: {a: 1, z: on}")
    assert spec.template_vars == {"a": False, "b": "false", "c": 3, "d": [1.5, "x"], "e": "007", "z": True}


@pytest.mark.parametrize(
    ("typed", "meant"), [("false", "off"), ("On", "on"), ("HIGH", "high"), ("2k", 2048), ("0", "off")]
)
def test_thinking_is_a_switch_an_effort_or_a_budget(read, typed, meant):
    assert read(f"thinking: {typed}").thinking == meant


def test_a_system_prompt_is_taken_as_it_is_and_an_empty_one_undoes_the_default(read):
    assert read(f"system: “Say Yes” {'x' * 5000} “Or No”").system == f"“Say Yes” {'x' * 5000} “Or No”"
    assert read("system: ''", "system: Be brief.").system is None
