"""Pulling and deleting models, and what to do here in place of Ollama's other ways to manage them."""

import hashlib
from contextlib import aclosing

from pydantic import Field

from llamaserve.api.encoding import Json, json_line
from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import ollama_error
from llamaserve.api.http.route import Result, not_offered
from llamaserve.api.replies.writer import Framing, Stream
from llamaserve.core.errors import LlamaserveError
from llamaserve.registry.downloads.downloads import Download
from llamaserve.service.service import Service

_SUCCESS = {"status": "success"}
_ADD_AN_ENTRY = "Run `llamaserve catalog --edit` on the server, and add"
_NO_CREATING = (
    f"Models are not created through the API here. {_ADD_AN_ENTRY} an entry with the same `path` or `hf` and its "
    "own `system`, `sampling` or `adapters`. Entries for one file share its memory."
)
_NO_COPYING = f"Models are not copied here. {_ADD_AN_ENTRY} the new name to the model's `aliases`."
_NO_PUSHING = (
    "Models are not pushed from here. `llamaserve pull MODEL` prints the path of its GGUF, which `hf upload` can "
    "publish on Hugging Face."
)


class NamedModel(Body):
    synonyms = {"name": "model"}

    model: str = Field(min_length=1)


class PullBody(NamedModel):
    stream: bool = True


class DeleteBody(NamedModel):
    force: bool = Field(False, description="Deletes the files even if other entries of the catalog use them.")


class PullLines(Framing[Download]):
    """Writes a download's progress as Ollama's status lines."""

    media_type = "application/x-ndjson"

    def __init__(self) -> None:
        self._last: Json = {"status": "pulling manifest"}

    def opening(self) -> str:
        return self.heartbeat()

    def frames(self, event: Download) -> str:
        previous = self._last
        self._last = _status(event) or previous
        if self._last == previous:
            return ""
        is_new_stage = previous.get("digest") != self._last.get("digest")
        return (_completed_line(previous) if is_new_stage else "") + json_line(self._last)

    def heartbeat(self) -> str:
        return json_line(self._last)

    def closing(self) -> str:
        return _completed_line(self._last) + json_line(_SUCCESS)

    def failure(self, error: LlamaserveError) -> str:
        return json_line(ollama_error(error))


def _completed_line(status: Json) -> str:
    """Returns the line that fills a stage's progress bar. Progress is sampled, so the real end is seldom seen."""
    return json_line(status | {"completed": status["total"]}) if "total" in status else ""


def _status(download: Download) -> Json | None:
    if not (download.stage and download.total):
        return None
    # Clients draw one bar for each digest.
    digest = hashlib.sha256(ascii((download.spec.hf, download.stage, download.total)).encode()).hexdigest()
    return {
        "status": f"pulling {digest[:12]}" if download.stage == "downloading" else "converting",
        "digest": f"sha256:{digest}",
        "total": download.total,
        "completed": round(download.fraction * download.total),
    }


async def pull(service: Service, body: PullBody) -> Result:
    """Download a model of the catalog, or `hf.co/owner/repo`, and stream the progress. Leaving stops it."""
    progress = service.models.pull(body.model)
    if body.stream:
        return Stream(progress, PullLines())
    async with aclosing(progress):
        async for _ in progress:
            pass
    return _SUCCESS


async def delete(service: Service, body: DeleteBody) -> Result:
    """Delete what the server downloaded for a model. Your own files are refused; shared ones need `force`."""
    await service.models.delete(body.model, force=body.force)
    return _SUCCESS


NOT_OFFERED = (
    not_offered("POST", "/api/create", _NO_CREATING, ollama_error),
    not_offered("POST", "/api/blobs/{digest}", _NO_CREATING, ollama_error),
    not_offered("POST", "/api/copy", _NO_COPYING, ollama_error),
    not_offered("POST", "/api/push", _NO_PUSHING, ollama_error),
)
