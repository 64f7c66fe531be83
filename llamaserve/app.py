"""Builds the ASGI app: every dialect's routes and the chat page, behind the access rules."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from llamaserve.api import anthropic, embeddings, llamacpp, ollama, openai, responses, shared_paths
from llamaserve.api.fields.body import Body
from llamaserve.api.http.access import CORS, AccessRules, check_binding
from llamaserve.api.http.errors import HttpError, error_response, log_refusal, masked_path
from llamaserve.api.http.openapi import openapi_document
from llamaserve.api.http.reading import BodyBudget
from llamaserve.api.http.route import Endpoint, Result, Route
from llamaserve.page import ROUTES as PAGE_ROUTES
from llamaserve.service.service import Service
from llamaserve.settings import Settings


async def health(service: Service, _: Body) -> Result:
    """Say that the server is up, whether or not a model is loaded."""
    return {"status": "ok"}


async def metrics(service: Service, _: Body) -> Result:
    """Give counters and gauges in Prometheus's text format."""
    cards = await service.models.describe_all()
    return Response(service.metrics.exposition(cards), media_type="text/plain; version=0.0.4")


async def openapi(service: Service, _: Body) -> Result:
    """Give this document."""
    return openapi_document(ROUTES)


ROUTES: tuple[Route, ...] = (
    *openai.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *ollama.ROUTES,
    *llamacpp.ROUTES,
    *embeddings.ROUTES,
    *shared_paths.ROUTES,
    Route("GET", "/metrics", metrics),
    *PAGE_ROUTES,
    Route("GET", "/health", health, public=True),
    Route("GET", "/openapi.json", openapi),
)


def create_app(settings: Settings | None = None) -> Starlette:
    """Returns the server as an ASGI app. Run it with lifespan events on: they start and stop the models."""
    settings = settings or Settings()
    check_binding(settings)
    service = Service(settings)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with service:
            yield

    addresses = _addresses(ROUTES)
    budget = BodyBudget(settings.max_bodies)
    # Of two routes at one path, the first decides the form of an error.
    error_shapes = {path: route.errors for path, route in reversed(addresses)}
    app = Starlette(
        routes=[
            routing.Route(path, Endpoint(route, service, budget), methods=[route.method]) for path, route in addresses
        ],
        middleware=[Middleware(AccessRules, settings, error_shapes), CORS],
        exception_handlers={404: _no_route, 405: _no_route},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.state.service = service
    return app


def _addresses(routes: Sequence[Route]) -> list[tuple[str, Route]]:
    """Returns each route at its path, and again with one `/v1` more or less, so that either base URL works."""
    return [
        *((route.path, route) for route in routes),
        *((route.path.removeprefix("/v1"), route) for route in routes if route.path.startswith("/v1/")),
        *(("/v1" + route.path, route) for route in routes),
    ]


async def _no_route(request: Request, raised: Exception) -> Response:
    """Answers a request for an unknown path, or with the wrong method, in the API's form of an error."""
    if isinstance(raised, HTTPException) and raised.headers:
        error = HttpError(405, "method_not_allowed", f"This route takes {raised.headers['Allow']}.", raised.headers)
    else:
        error = HttpError(404, "unknown_route", "There is no such route. /openapi.json lists those that exist.")
    log_refusal(request.method, masked_path(request.scope["path"], (route.path for route in ROUTES)), error)
    return error_response(error)
