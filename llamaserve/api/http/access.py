"""Who may connect: the Host and Origin rules, CORS, and the API key."""

import hmac
import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from llamaserve.api.http.errors import (
    ErrorShape,
    Forbidden,
    HttpError,
    error_response,
    log_refusal,
    masked_path,
    openai_error,
)
from llamaserve.core.errors import LlamaserveError
from llamaserve.settings import Settings

# Desktop apps' origins, which no website can send.
_APP_ORIGINS = (
    *("app://obsidian.md", "vscode-webview://*", "vscode-file://*"),
    *("tauri://localhost", "http://tauri.localhost", "https://tauri.localhost"),
)
_DOCKER_HOST = "host.docker.internal"

# This allows every origin, because AccessRules runs first and refuses those that are not allowed.
CORS = Middleware(
    CORSMiddleware,
    allow_origin_regex=".*",
    allow_methods=["GET", "HEAD", "POST", "DELETE"],
    allow_headers=["*"],
    allow_private_network=True,
    expose_headers=["retry-after", "x-should-retry"],
)


def check_binding(settings: Settings) -> None:
    """Refuses to listen beyond loopback without a key, unless --no-auth is given."""
    if not (_is_loopback(settings.host) or _api_key(settings) or settings.no_auth):
        raise LlamaserveError(
            f"Listening on {settings.host} lets other machines use the server. "
            "Give it a key with --api-key, or pass --no-auth to let anyone in."
        )


def check_may_manage(settings: Settings) -> None:
    """Refuses management on an open server. Whoever can pull can fill the disk, and hand the engine any file."""
    if not (_is_loopback(settings.host) or _api_key(settings)):
        raise Forbidden(
            "A server that is open to the network without a key does not pull or delete models. "
            "Start it with --api-key, or use `llamaserve pull` and `llamaserve rm` on its machine."
        )


def management_refusal(headers: Headers, settings: Settings) -> Forbidden | None:
    """Returns the error for an Origin that may only chat, else None.

    A local Origin is not trusted to manage models, since any dev server or saved web page has one.
    """
    origin = headers.get("origin")
    if origin is None or _is_trusted_origin(origin.lower(), headers.get("host", "").lower(), settings):
        return None
    return Forbidden(
        f"The Origin {origin[:200]!r} may chat, but not manage models. "
        "To allow that, start the server with --allow-origin."
    )


def check_key(headers: Headers, settings: Settings) -> None:
    key = _api_key(settings)
    if not key:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    if not any(hmac.compare_digest(each.encode("latin-1"), key) for each in offered):
        message = "The API key is missing or wrong. Send the server's key as a bearer token or as x-api-key."
        raise HttpError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})


@dataclass(frozen=True)
class AccessRules:
    """Middleware that keeps websites out, whether they call across origins or use DNS rebinding."""

    app: ASGIApp
    settings: Settings
    shapes: Mapping[str, ErrorShape]  # by path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        if refusal:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            log_refusal(scope["method"], masked_path(path, self.shapes), refusal)
            shape = self.shapes.get(path, openai_error)
            return await error_response(refusal, shape)(scope, receive, send)
        return await self.app(scope, receive, send)

    def _refusal(self, headers: Headers) -> Forbidden | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_name(host)
        if host and not self._allows_host(name):
            return Forbidden(
                f"The Host {name[:200]!r} is not allowed. To allow it, start the server with --allow-host."
            )
        if origin is not None and not self._allows_origin(origin.lower(), host):
            return Forbidden(
                f"The Origin {origin[:200]!r} is not allowed. To allow it, start the server with --allow-origin."
            )
        return None

    def _allows_host(self, name: str) -> bool:
        """Stops DNS rebinding on loopback. On a network the server has names that we can't know, and a key."""
        allowed = [_DOCKER_HOST, *map(_host_name, self.settings.allow_host)]
        return not _is_loopback(self.settings.host) or _is_loopback(name) or _matches(name, allowed)

    def _allows_origin(self, origin: str, host: str) -> bool:
        return _is_local_origin(origin) or _is_trusted_origin(origin, host, self.settings)


def _is_local_origin(origin: str) -> bool:
    scheme, separator, authority = origin.partition("://")
    if scheme in ("http", "https"):
        return _is_loopback(_host_name(authority))
    return scheme + separator == "file://"


def _is_trusted_origin(origin: str, host: str, settings: Settings) -> bool:
    """Returns whether it is the server's own origin, a desktop app's, or one from --allow-origin."""
    allowed = [*_APP_ORIGINS, *(each.rstrip("/") for each in settings.allow_origin)]
    return origin in (f"http://{host}", f"https://{host}") or _matches(origin, allowed)


def _api_key(settings: Settings) -> bytes:
    return settings.api_key.get_secret_value().encode() if settings.api_key else b""


def _host_name(authority: str) -> str:
    """Returns the host of `host:port`, or an empty string if the text is anything else."""
    with suppress(ValueError):
        parts = urlsplit(f"//{authority}")
        if parts.hostname and parts.netloc == authority and "@" not in authority:
            return parts.hostname
    return ""


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower().rpartition(".")[2] == "localhost"


def _matches(text: str, patterns: list[str]) -> bool:
    return any(text == pattern or fnmatchcase(text, pattern) for pattern in map(str.lower, patterns) if pattern)
