"""A local page may chat, and only the origins that the user trusts may manage models."""

import httpx
import pytest

from tests.support.scripts import chatml
from tests.support.server import serve

LOCAL_PAGES = "http://localhost:3000", "http://127.0.0.1:1", "https://[::1]", "http://app.localhost", "file://"
UNKNOWN = {"model": "unknown"}
UNLOAD = UNKNOWN | {"keep_alive": 0}
# Each with its status for a client that may send it.
MANAGING = [
    ("POST", "/api/pull", UNKNOWN, 404),
    ("POST", "/v1/api/pull", UNKNOWN, 404),
    ("DELETE", "/api/delete", UNKNOWN, 404),
    ("POST", "/api/generate", UNLOAD, 404),
    ("POST", "/api/chat", UNKNOWN | {"keep_alive": "0s"}, 404),
    ("POST", "/api/embed", UNLOAD, 404),
    ("POST", "/models", UNKNOWN, 404),
    ("POST", "/v1/models/unload", UNKNOWN, 404),
    ("DELETE", "/models?model=unknown", None, 404),
    ("GET", "/page/machine", None, 200),
    ("GET", "/page/model?name=unknown", None, 404),
    ("GET", "/page/repo?address=?", None, 400),
]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("origins"), ("--allow-origin", "http://localhost:5173")
    with (
        serve(folder, {"hello": chatml("Hello")}, *flags, env={"HF_HUB_OFFLINE": "1"}) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield client


@pytest.mark.parametrize(("method", "path", "body", "status"), MANAGING)
def test_only_a_trusted_origin_manages_models(http, method, path, body, status):
    for origin in LOCAL_PAGES:
        response = http.request(method, path, json=body, headers={"origin": origin})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (403, origin)
        assert "--allow-origin" in response.text
    own = str(http.base_url).rstrip("/")
    apps = "app://obsidian.md", "tauri://localhost", "http://tauri.localhost", "vscode-webview://1a"
    for headers in ({}, *({"origin": origin} for origin in (own, "http://localhost:5173", *apps))):
        assert http.request(method, path, json=body, headers=headers).status_code == status


@pytest.mark.parametrize("origin", LOCAL_PAGES)
def test_a_local_page_chats_but_does_not_decide_when_the_model_is_unloaded(http, origin):
    http.post("/api/generate", json={"model": "hello", "keep_alive": -1})
    (before,) = http.get("/api/ps").json()["models"]
    body = {"model": "hello", "prompt": "Hi", "stream": False, "keep_alive": 0}
    reply = http.post("/api/generate", json=body, headers={"origin": origin}).json()
    assert reply["response"] == "Hello" and "`keep_alive` was not applied" in reply["warnings"][0]["message"]
    (after,) = http.get("/api/ps").json()["models"]
    assert after["expires_at"][:4] == before["expires_at"][:4]
