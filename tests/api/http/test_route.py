import json
from http.client import HTTPConnection

import pytest

from tests.support.server import wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_reply(scripted, http, stream):
    def running():
        return sum(model["requests"] for model in http.get("/api/ps").json()["models"] if model["name"] == "endless")

    cancelled = scripted.log().count("endless: cancelled")
    connection = HTTPConnection(scripted.url.removeprefix("http://"))
    body = {"model": "endless", "prompt": "Go", "loop_guard": False, "stream": stream}
    connection.request("POST", "/v1/completions", json.dumps(body))
    wait_until(running)
    connection.close()
    wait_until(lambda: scripted.log().count("endless: cancelled") > cancelled)
    assert not running()


def test_a_refusal_is_logged_without_the_prompt(scripted, http):
    http.post("/v1/completions", json={"prompt": "a private matter", "min_p": "a private value"})
    scripted.wait_for_log("Refused POST /v1/completions: `min_p`")
    assert "a private" not in scripted.log()
