"""How a dialect describes a route, and how one runs: check the key, read the body, answer until the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from llamaserve.api.encoding import Json, json_response
from llamaserve.api.fields.body import Body
from llamaserve.api.http.access import check_key, check_may_manage, management_refusal
from llamaserve.api.http.errors import (
    ErrorShape,
    Forbidden,
    NotOffered,
    client_error,
    error_response,
    log_refusal,
    openai_error,
)
from llamaserve.api.http.reading import BodyBudget, BodyShare, read_body
from llamaserve.core.errors import LlamaserveError
from llamaserve.service.service import Service

Method = Literal["GET", "POST", "DELETE"]
Result = Json | ASGIApp  # a JSON object, or any Starlette response


@dataclass(frozen=True)
class Route:
    method: Method
    path: str
    handler: Callable[[Service, Any], Awaitable[Result]]  # takes the parsed `body`; its docstring is the summary
    body: type[Body] = Body  # without a JSON body: the path's and the query's parameters
    errors: ErrorShape = openai_error
    public: bool = False  # answers without the API key
    manages: bool = False  # pulls or deletes models, or shows their files, which not every client that may chat may do
    takes_query: bool = False  # its parameters are in the query, and any body is left unread

    @property
    def has_json_body(self) -> bool:
        """Returns whether to read a JSON body. A route with parameters in its path has none."""
        return self.method != "GET" and "{" not in self.path and not self.takes_query


def not_offered(method: Method, path: str, message: str, errors: ErrorShape) -> Route:
    """Returns a route for a feature that this server lacks, which answers with a 400 and the message."""

    async def refuse(service: Service, _: Body) -> Result:
        """Not offered: answers with what to do in its place."""
        raise NotOffered(message)

    return Route(method, path, refuse, errors=errors, takes_query=True)


@dataclass(frozen=True)
class Endpoint:
    """The ASGI app that runs one route."""

    route: Route
    service: Service
    budget: BodyBudget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        share = BodyShare(self.budget)
        try:
            body = await self._check_and_parse(Request(scope, receive), share)
        except ClientDisconnect:
            return
        except Exception as raised:
            error = client_error(raised)
            log_refusal(self.route.method, self.route.path, error)
            await self._error_response(error)(scope, receive, send)
        else:
            async with asyncio.TaskGroup() as group:  # whichever ends first cancels the other
                answer = group.create_task(self._answer(body, scope, receive, send))
                disconnect = group.create_task(_wait_for_disconnect(receive))
                answer.add_done_callback(lambda _: disconnect.cancel())
                disconnect.add_done_callback(lambda _: answer.cancel())
        finally:
            share.shrink(0)

    async def _check_and_parse(self, request: Request, share: BodyShare) -> Body:
        settings = self.service.settings
        if not self.route.public:
            check_key(request.headers, settings)
        refusal = management_refusal(request.headers, settings)
        if self.route.manages:
            check_may_manage(settings)
            if refusal:
                raise refusal
        if self.route.has_json_body:
            body = await read_body(request, self.route.body, settings, share)
        else:
            body = self.route.body.parse({**request.query_params, **request.path_params})
        if refusal:
            body.forbid_unloading(refusal)
        return body

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self.route.handler(self.service, body)
            await (json_response(result) if isinstance(result, dict) else result)(scope, receive, send)
        except Exception as error:  # a stream raises only while its headers have not gone
            if isinstance(error, Forbidden | NotOffered):  # the service logs the others
                log_refusal(self.route.method, self.route.path, error)
            await self._error_response(client_error(error))(scope, receive, send)

    def _error_response(self, error: LlamaserveError) -> Response:
        error.__traceback__ = None  # its frames hold the body, in a cycle that would outlive the request
        return error_response(error, self.route.errors)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
