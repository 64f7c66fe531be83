"""Talks to a server on behalf of a command."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from llamaserve.core.errors import LlamaserveError, UnknownModel

if TYPE_CHECKING:
    from llamaserve.settings import Settings

SERVER_HEADER = "llamaserve"  # tells us from the other programs that like our port
_PROBE_SECONDS = 10


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = None

    @classmethod
    def from_settings(cls, settings: "Settings") -> "Client":
        key = settings.api_key.get_secret_value() if settings.api_key else None
        return cls(base_url(settings.host, settings.port), key)

    def is_server_running(self) -> bool:
        try:
            with closing(self._connect(_PROBE_SECONDS)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().getheader("server") == SERVER_HEADER
        except (OSError, HTTPException):
            return False

    def call(self, path: str, body: object = None) -> Any:
        """Sends a GET, or a POST if there is a body, and returns the parsed answer."""
        with self._send(path, body) as response:
            return json.load(response)

    def stream(self, path: str, body: object) -> Iterator[Any]:
        """Sends a POST, and yields the parsed data of each server-sent event."""
        with self._send(path, body) as response:
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise LlamaserveError(chunk["error"]["message"])
                    yield chunk
        raise LlamaserveError(f"The server at {self.url} went away in the middle of the reply.")

    def model(self, name: str | None) -> Any:
        """Returns the server's entry for this name or alias, or for its default model."""
        if name:
            return self.call(f"/v1/models/{quote(name, errors='replace')}")
        models = self.call("/v1/models")["data"]
        if models:
            return models[0]  # the default comes first
        raise UnknownModel("There are no models. Add one to the catalog, or run `llamaserve pull`.")

    def _connect(self, timeout: float | None = None) -> HTTPConnection:
        return HTTPConnection(self.url.removeprefix("http://"), timeout=timeout)

    @contextmanager
    def _send(self, path: str, body: object) -> Iterator[HTTPResponse]:
        headers = {"content-type": b"application/json"} | ({"x-api-key": self.key.encode()} if self.key else {})
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(self._connect()) as connection:
                connection.request(method, path, content, headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise _read_error(response)
                    yield response
        except (OSError, HTTPException) as error:
            raise LlamaserveError(f"The connection to {self.url} failed: {error}") from None


def base_url(host: str, port: int) -> str:
    """Returns the URL at which a program on this machine reaches a server that listens on `host`."""
    host = host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _read_error(response: HTTPResponse) -> LlamaserveError:
    if response.status == 401:
        return LlamaserveError("The server wants its API key. Set LLAMASERVE_API_KEY to it.")
    try:
        error = json.load(response)["error"]
    except ValueError:
        error = f"The server answered {response.status} {response.reason}."
    kind = UnknownModel if response.status == 404 else LlamaserveError
    refusal = kind(error if isinstance(error, str) else error["message"])
    if isinstance(error, dict):
        refusal.code = error.get("code") or refusal.code
    return refusal
