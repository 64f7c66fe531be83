import ollama
import pytest


def test_tags(scripted):
    models = {model.model: model for model in ollama.Client(scripted.url).list().models}
    assert {"hello", "remote"} < models.keys()
    assert len({model.digest for model in models.values()}) == len(models)


@pytest.mark.parametrize(
    ("name", "more"), [("hello:latest", []), ("thinker", ["thinking"]), ("coder", ["insert"]), ("remote", [])]
)
def test_show_gives_capabilities(scripted, name, more):
    assert ollama.Client(scripted.url).show(name).capabilities == ["completion", "tools", *more]


def test_an_unknown_model_is_a_404(scripted):
    with pytest.raises(ollama.ResponseError, match="hello") as raised:
        ollama.Client(scripted.url).show("nobody")
    assert raised.value.status_code == 404


def test_the_version_satisfies_codex(http):
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 13, 4)
