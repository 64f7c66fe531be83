"""The app is called in this process, so that no test listens beyond loopback."""

import logging

import httpx
import pytest

from llamaserve import Settings, create_app
from llamaserve.app import ROUTES
from llamaserve.core.errors import LlamaserveError

pytestmark = pytest.mark.anyio


@pytest.fixture
def call(tmp_path):
    catalog = tmp_path / "models.yaml"
    catalog.write_text("models: {}")

    async def call(headers, method="GET", path="/api/version", **settings):
        transport = httpx.ASGITransport(create_app(Settings(catalog=catalog, **settings)))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8080") as client:
            return await client.request(method, path, headers=headers)

    return call


@pytest.mark.parametrize(
    "origin",
    [
        *("http://127.0.0.1:8080", "http://localhost:3000", "https://[::1]", "app://obsidian.md", "tauri://localhost"),
        *("http://tauri.localhost", "vscode-webview://1a2b", "vscode-file://vscode-app", "file://"),
    ],
)
async def test_loopback_and_desktop_origins_are_allowed(call, origin):
    response = await call({"origin": origin})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [
        *("https://site.example", "null", "", "chrome-extension://abc", "moz-extension://abc", "http://[bad"),
        *("http://localhost.site.example", "http://127.0.0.1.site.example", "http://site.example/@localhost"),
        *("http://notlocalhost", "app://obsidian.md.site.example", "http://192.168.1.2"),
    ],
)
@pytest.mark.parametrize("method", ["GET", "OPTIONS"])
async def test_other_origins_are_refused(call, method, origin):
    response = await call({"origin": origin}, method)
    assert response.status_code == 403 and "--allow-origin" in response.json()["error"]
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "[::1]:8080", "127.0.0.2", "host.docker.internal:8080"])
async def test_local_hosts_are_allowed(call, host):
    assert (await call({"host": host})).status_code == 200


@pytest.mark.parametrize("host", ["site.example", "localhost.site.example:8080", "a@localhost", "[", "192.168.1.2"])
async def test_a_foreign_host_is_refused_even_as_its_own_origin(call, host):
    response = await call({"host": host, "origin": f"http://{host}"})
    assert response.status_code == 403 and "--allow-host" in response.text


@pytest.mark.parametrize(
    ("headers", "settings"),
    [
        ({"origin": "https://site.example"}, {"allow_origin": ["https://Site.example/"]}),
        ({"origin": "chrome-extension://abc"}, {"allow_origin": ["chrome-extension://*"]}),
        ({"origin": "null"}, {"allow_origin": ["null"]}),
        ({"host": "box.example:8080", "origin": "http://box.example:8080"}, {"allow_host": ["box.example"]}),
        ({"host": "box.example"}, {"allow_host": ["*"]}),
        ({"host": "box.example", "origin": "http://box.example"}, {"host": "0.0.0.0", "no_auth": True}),
    ],
)
async def test_flags_allow_more(call, headers, settings):
    assert (await call(headers, **settings)).status_code == 200


async def test_a_preflight_needs_no_key_and_allows_the_headers_asked_for(call):
    headers = {"origin": "app://obsidian.md", "access-control-request-headers": "authorization,x-stainless-os"}
    headers |= {"access-control-request-method": "POST", "access-control-request-private-network": "true"}
    response = await call(headers, "OPTIONS", "/v1/chat/completions", api_key="secret")
    assert response.is_success and response.headers["access-control-allow-private-network"] == "true"
    assert response.headers["access-control-allow-origin"] == "app://obsidian.md"
    assert response.headers["access-control-allow-headers"] == "authorization,x-stainless-os"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer secret"}, 200),
        ({"authorization": "bearer  secret"}, 200),
        ({"authorization": "Bearer dummy", "x-api-key": "secret"}, 200),
        ({}, 401),
        ({"authorization": "Bearer secret2"}, 401),
        ({"authorization": "Basic secret"}, 401),
        ({"x-api-key": "secrét".encode()}, 401),
    ],
)
async def test_the_key(call, caplog, headers, status):
    caplog.set_level(logging.DEBUG, "llamaserve")
    assert (await call(headers, api_key="secret")).status_code == status
    assert "secr" not in caplog.text


async def test_only_health_and_the_page_answer_without_the_key(call):
    statuses = {
        route.path: (await call({}, route.method, route.path, api_key="secret")).status_code for route in ROUTES
    }
    assert {path.split("/")[1] for path, status in statuses.items() if status != 401} <= {"health", "", "page"}
    assert statuses["/health"] == 200


async def test_a_key_is_ignored_when_the_server_has_none(call):
    assert (await call({"authorization": "Bearer dummy"})).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.168.1.2"])
async def test_binding_beyond_loopback_needs_a_key(host):
    with pytest.raises(LlamaserveError, match=r"--api-key.*--no-auth"):
        create_app(Settings(host=host, api_key=""))
