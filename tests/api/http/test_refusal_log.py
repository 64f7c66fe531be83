import logging

import pytest
from starlette.testclient import TestClient

from llamaserve import Settings, create_app
from llamaserve.api.http.errors import client_error
from tests.support.server import write_catalog

SECRET = "resp_31337"
SITE = {"origin": "https://site.example"}
PART = {"messages": [{"role": "user", "content": [{"type": SECRET + "x" * 50}]}]}


@pytest.mark.parametrize(
    ("method", "path", "sent", "line"),
    [
        ("GET", f"/v1/responses/{SECRET}", {"headers": {"x-api-key": SECRET}}, "GET /v1/responses/{id}: The API key"),
        ("GET", f"/responses/{SECRET}", {"headers": SITE}, "GET /responses/*: The Origin 'https://site.example'"),
        ("GET", f"/v1/models/a/{SECRET}", {"headers": {"host": "site.example"}}, "GET /v1/models/*/*: The Host"),
        ("POST", f"/v1/responses/{SECRET}", {}, "POST /v1/responses/*: This route takes"),
        ("POST", f"/v1/responses/{SECRET}/cancel?key={SECRET}", {}, "POST /v1/responses/*/*: There is no such"),
        ("POST", f"/api/blobs/{SECRET}", {}, "POST /api/blobs/{digest}: Models are not created"),
        ("POST", "/v1/chat/completions", {"json": PART}, "POST /v1/chat/completions: `messages[0].content[0]`"),
        ("POST", "/completion", {"content": '{"seed": 31337e999}'}, "POST /completion: The body is not valid JSON"),
    ],
)
def test_a_refusal_is_logged_without_ids_or_values(tmp_path, caplog, method, path, sent, line):
    caplog.set_level(logging.DEBUG, "llamaserve")
    app = create_app(Settings(catalog=write_catalog(tmp_path, {}), api_key="key"))
    TestClient(app, "http://localhost", headers={"x-api-key": "key"}).request(method, path, **sent)
    (logged,) = (record.getMessage() for record in caplog.records if record.name == "llamaserve.api")
    assert logged.startswith(f"Refused {line}") and "31337" not in logged


def test_a_bug_is_logged_with_its_place_and_without_its_text(caplog):
    with pytest.raises(ValueError, match=SECRET) as raised:
        int(SECRET)
    client_error(raised.value)
    assert "ValueError" in caplog.text and "int(SECRET)" in caplog.text and SECRET not in caplog.text
