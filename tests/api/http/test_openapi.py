import jsonschema
import pytest

from llamaserve.app import ROUTES


def test_every_route_is_described(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert all(paths[route.path.replace(":path", "")][route.method.lower()]["summary"] for route in ROUTES)
    assert paths["/v1/models/{model}"]["get"]["parameters"][0]["in"] == "path"


def test_a_bodys_schema_holds_the_servers_ranges(http):
    document = http.get("/openapi.json").json()
    body = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    schema = body | {"components": document["components"]}
    request = {"messages": [{"role": "user", "content": "Hi"}], "stop": "x"}
    jsonschema.validate(request, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(request | {"top_p": 3}, schema)
