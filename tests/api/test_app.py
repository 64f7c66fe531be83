import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from llamaserve import Settings, create_app
from tests.support.scripts import chatml
from tests.support.server import write_catalog


@pytest.fixture
def app(tmp_path):
    catalog = write_catalog(tmp_path, {"hello": chatml("Hello")})
    return create_app(Settings(catalog=catalog, cache_dir=tmp_path / "cache", threads=1))


def test_an_app_can_be_started_again(app):
    for _ in range(2):
        with TestClient(app, base_url="http://localhost") as client:
            assert client.post("/completion", json={"prompt": "Hi"}).json()["content"] == "Hello"


def test_a_mounted_app_answers_and_refuses_in_each_dialect(app):
    outer = Starlette(routes=[Mount("/llm", app)], lifespan=lambda _: app.router.lifespan_context(app))
    with TestClient(outer, base_url="http://localhost/llm") as client:
        assert client.post("/completion", json={"prompt": "Hi"}).json()["content"] == "Hello"
        assert client.post("/v1/messages", headers={"origin": "null"}).json()["type"] == "error"


@pytest.mark.parametrize("path", ["/health", "/v1/health", "/models", "/v1/v1/models", "/v1/api/tags", "/v1/props"])
def test_the_address_works_with_and_without_v1(http, path):
    assert http.get(path).status_code == 200


def test_an_unknown_route_and_a_wrong_method_are_json_errors(http):
    missing, wrong = http.get("/v1/images"), http.get("/v1/chat/completions")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "unknown_route")
    assert (wrong.status_code, wrong.json()["error"]["code"], wrong.headers["allow"]) == (
        405,
        "method_not_allowed",
        "POST",
    )
