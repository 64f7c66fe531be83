import pytest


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
