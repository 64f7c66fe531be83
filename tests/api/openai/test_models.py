import anthropic
import openai
import pytest

from tests.support.server import wait_until


def test_the_list_has_the_default_first(scripted):
    first, *rest = scripted.openai.models.list()
    assert (first.id, first.default) == ("hello", True)
    assert not any(model.default or "status" in model.model_extra for model in rest)


@pytest.mark.parametrize(("name", "context"), [("hello", 512), ("unused", 2048), ("remote", 8192), ("vague", None)])
def test_the_context_is_wherever_an_app_looks(http, name, context):
    wait_until(lambda: http.get("/v1/models/unused").json().get("context_length"))
    wait_until(lambda: http.get("/v1/models/hello").json().get("context_length"))
    entry = next(entry for entry in http.get("/v1/models").json()["data"] if entry["id"] == name)
    studio = next(entry for entry in http.get("/api/v0/models").json()["data"] if entry["id"] == name)
    shown = http.post("/api/show", json={"model": name}).json()["model_info"]
    assert [
        entry.get("context_length"),
        entry["meta"].get("n_ctx"),
        studio.get("max_context_length"),
        shown.get(f"{shown['general.architecture']}.context_length"),
        http.get("/props", params={"model": name}).json()["default_generation_settings"].get("n_ctx"),
    ] == [context] * 5
    assert entry["pricing"] == {"prompt": "0", "completion": "0"}


def test_describing_a_model_neither_loads_nor_fetches_it(scripted):
    assert [scripted.openai.models.retrieve(name).state for name in ("unused", "remote")] == [
        "on_disk",
        "not_downloaded",
    ]


def test_one_model_by_an_alias_with_a_slash(scripted):
    assert scripted.openai.models.retrieve("team/greeter").id == "hello"
    with pytest.raises(openai.NotFoundError):
        scripted.openai.models.retrieve("nobody")


def test_anthropics_client_lists_the_models(scripted):
    first, *others = anthropic.Anthropic(base_url=scripted.url, api_key="none").models.list()
    assert (first.type, first.display_name, first.created_at.year > 2020, len(others)) == ("model", "hello", True, 8)
