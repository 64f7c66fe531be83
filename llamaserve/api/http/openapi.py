"""The OpenAPI document, generated from the routes and their bodies."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from llamaserve.api.encoding import Json
from llamaserve.api.http.route import Route
from llamaserve.core.errors import InvalidRequest

_PATH_PARAMETER = re.compile(r"\{(\w+)(:\w+)?\}")
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def openapi_document(routes: Sequence[Route]) -> Json:
    bodies = dict.fromkeys(route.body for route in routes if route.has_json_body)
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _operation(route)
        if route.has_json_body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        else:
            operation["parameters"] = _parameters(route)
        paths.setdefault(_PATH_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "llamaserve",
            "version": version("llamaserve"),
            "description": "In any body, null means absent and an unknown field gets a warning.",
        },
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _SECURITY_SCHEMES},
    }


def _operation(route: Route) -> Json:
    example = route.errors(InvalidRequest("What is wrong, and the fix."))
    return {
        "summary": (route.handler.__doc__ or "").partition("\n")[0],
        "security": [] if route.public else [{}, *({name: []} for name in _SECURITY_SCHEMES)],
        "responses": {
            "200": {"description": "The reply, in the shape that the route's original API gives it."},
            "default": {"description": "An error.", "content": {"application/json": {"example": example}}},
        },
    }


def _parameters(route: Route) -> list[Json]:
    in_path = {name for name, _ in _PATH_PARAMETER.findall(route.path)}
    return [
        {"name": name, "in": "path" if name in in_path else "query", "required": name in in_path, "schema": schema}
        for name, schema in route.body.model_json_schema()["properties"].items()
    ]
