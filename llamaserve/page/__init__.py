"""The chat page: the files in static/, and the routes that only it calls."""

import asyncio
from dataclasses import asdict
from pathlib import Path

from pydantic import Field
from starlette.responses import Response

from llamaserve.api.encoding import Json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import HttpError
from llamaserve.api.http.route import Result, Route
from llamaserve.page import attachments, library
from llamaserve.service.service import Service

_STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`, which on Windows may call a script plain text.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types rendered-markdown",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link in a reply is looked up before anyone follows it
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class FileName(Body):
    name: str


class MarkdownText(Body):
    text: str = Field(max_length=500_000, description="Markdown. The page shows a longer reply as plain text.")


async def page(service: Service, _: Body) -> Result:
    """Show the chat page."""
    return _file_response(_STATIC / "index.html")


async def page_file(service: Service, wanted: FileName) -> Result:
    """Fetch one of the chat page's scripts, styles or images."""
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES}
    if wanted.name not in files:
        raise HttpError(404, "unknown_route", "The chat page has no such file.")
    return _file_response(files[wanted.name])


async def render(service: Service, source: MarkdownText) -> Result:
    """Render Markdown for the chat page."""
    return await asyncio.to_thread(_render_markdown, source.text)


async def limits(service: Service, _: Body) -> Result:
    """Give the limits that the chat page keeps a request within."""
    return {"max_body": int(service.settings.max_body), "max_pictures": service.settings.max_pictures}


def _render_markdown(text: str) -> Json:
    from llamaserve.page import markdown  # its libraries are slow to import, and only the page needs them

    return asdict(markdown.render(text))


def _file_response(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


ROUTES = (
    Route("GET", "/", page, public=True),  # the page itself asks for the key
    Route("GET", "/page/machine", library.machine, manages=True),
    Route("GET", "/page/model", library.model, library.ModelQuery, manages=True),
    Route("GET", "/page/repo", library.repo, library.RepoQuery, manages=True),
    Route("GET", "/page/search", library.search, library.SearchQuery, manages=True),
    Route("GET", "/page/unfinished", library.unfinished, manages=True),
    Route("GET", "/page/limits", limits),
    Route("GET", "/page/{name}", page_file, FileName, public=True),
    Route("POST", "/page/render", render, MarkdownText),
    Route("POST", "/page/document", attachments.document, attachments.DocumentFile),
    Route("POST", "/page/scans", attachments.scans, attachments.PdfPages),
    Route("POST", "/page/picture", attachments.picture, attachments.PictureFile),
)
