"""Runs one route: check the key, read the body, call the handler, and stop if the client leaves."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llamaserve.api.encoding import json_response
from llamaserve.api.fields.body import Body
from llamaserve.api.http.access import check_key, log_refusal
from llamaserve.api.http.errors import error_response, explained
from llamaserve.api.http.reading import read_body
from llamaserve.api.http.route import Route
from llamaserve.core.errors import LlamaserveError
from llamaserve.service.service import Service


@dataclass(frozen=True)
class Endpoint:
    route: Route
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._admit(Request(scope, receive))
        except ClientDisconnect:
            return
        except LlamaserveError as error:
            log_refusal(scope, error)
            await self._refusal(error)(scope, receive, send)
        else:
            await _first_of(self._answer(body, scope, receive, send), _disconnect(receive))

    async def _admit(self, request: Request) -> Body:
        if not self.route.public:
            check_key(request.headers, self.service.settings)
        if self.route.method == "GET":
            return self.route.body.parse({**request.query_params, **request.path_params})
        return await read_body(request, self.route.body, self.service.settings)

    async def _answer(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self.route.handler(self.service, body)
            await (json_response(result) if isinstance(result, dict) else result)(scope, receive, send)
        except Exception as error:  # a stream raises only while its headers have not gone
            await self._refusal(explained(error))(scope, receive, send)

    def _refusal(self, error: LlamaserveError) -> Response:
        error.__traceback__ = None  # its frames hold the body, in a cycle that would outlive the request
        return error_response(error, self.route.errors)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first_of(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
