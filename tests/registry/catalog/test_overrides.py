from pathlib import Path

import pytest

from llamaserve.core.errors import CatalogError
from llamaserve.core.model.overrides import Override
from llamaserve.registry.catalog.source import CatalogSource
from llamaserve.registry.downloads.store import ModelStore

CATALOG = """\
models:
  a: {hf: o/a, context: 4k, stop: END, max_tokens: 9, sampling: {top_k: 5}, rope: {factor: 2}}
  b: {hf: o/b, context: 4k}
"""


@pytest.fixture
def source(tmp_path):
    def with_flags(*pairs, names=("a",)):
        (tmp_path / "models.yaml").write_text(CATALOG)
        overrides = [Override(*pair.split("=", 1), "--set") for pair in pairs]
        return CatalogSource(tmp_path / "models.yaml", ModelStore(tmp_path), names, overrides)

    return with_flags


def test_a_flag_changes_only_the_named_models_and_is_their_source(source):
    models = source("n_ctx=8k", "temperature=0.2", "rope.scaling=yarn").current().models
    assert (models["a"].context, models["b"].context) == (8192, 4096)
    assert models["a"].sampling.model_dump(exclude_unset=True) == {"temperature": 0.2, "top_k": 5}
    assert (models["a"].rope.scaling, models["a"].rope.factor) == ("yarn", 2)
    assert [models["a"].origins[key] for key in ("context", "sampling.temperature")] == ["--set"] * 2


def test_a_flag_outlives_an_edit_of_the_catalog(source, tmp_path):
    watched = source("context=8k")
    (tmp_path / "models.yaml").write_text(CATALOG.replace("max_tokens: 9", "max_tokens: 100"))
    assert (watched.current().find("a").context, watched.current().find("a").max_tokens) == (8192, 100)


@pytest.mark.parametrize(
    ("pairs", "key", "value"),
    [
        (["stop=[INST]"], "stop", ("[INST]",)),
        (['stop=["a", "b"]'], "stop", ("a", "b")),
        (["stop=a: #b", "stop=c, d"], "stop", ("a: #b", "c, d")),
        (["stop="], "stop", ()),
        (["template_vars.language=French"], "template_vars", {"language": "French"}),
        (["max-tokens="], "max_tokens", None),
        (["aliases=[x, y]"], "aliases", ("x", "y")),
        (["path=own.gguf"], "path", Path("own.gguf").absolute()),
        (["path=own.gguf"], "hf", None),
    ],
)
def test_values_are_taken_as_the_shell_hands_them_over(source, pairs, key, value):
    assert getattr(source(*pairs).current().find("a"), key) == value


@pytest.mark.parametrize(
    ("pairs", "names", "cause"),
    [
        (["contxt=1"], ["a"], "--set: Unknown key 'contxt'.*Did you mean 'context'"),
        (["context=many"], ["a"], "--set: `context` can't be 'many'"),
        (["rope={factor: 2"], ["a"], "--set: This is not valid YAML"),
        (["context=1k", "n_ctx=2k"], ["a"], "different values"),
        (["context=1k"], [], "names none"),
        (["path=x.gguf"], ["a", "b"], "name only one"),
        (["hf="], ["a"], "needs a value"),
    ],
)
def test_a_flag_that_cannot_apply_is_an_error(source, pairs, names, cause):
    with pytest.raises(CatalogError, match=cause):
        source(*pairs, names=names)
