"""How a dialect describes its routes. The server and the OpenAPI document are both built from these."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.types import ASGIApp

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import ErrorShape, openai_error
from llamaserve.service.service import Service

Result = Json | ASGIApp  # a JSON object, or any Starlette response


@dataclass(frozen=True)
class Route:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[[Service, Any], Awaitable[Result]]  # takes the parsed `body`; its docstring is the summary
    body: type[Body] = Body  # for a GET: the path's and the query's parameters
    errors: ErrorShape = openai_error
    public: bool = False  # answers without the API key
