"""Pulling and deleting models, and what to do here in place of Ollama's other ways to manage them."""

import hashlib
from collections.abc import Mapping
from contextlib import aclosing
from typing import ClassVar

from pydantic import Field

from llamaserve.api.encoding import Json, to_json
from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import NotOffered
from llamaserve.api.http.route import Result
from llamaserve.api.ollama.writer import ollama_error
from llamaserve.api.replies.writer import Framing, Stream
from llamaserve.core.errors import LlamaserveError
from llamaserve.registry.downloads.downloads import Download
from llamaserve.service.service import Service

_SUCCESS = {"status": "success"}
_ADD_AN_ENTRY = "Run `llamaserve catalog --edit` on the server, and add"


class NamedModel(Body):
    synonyms: ClassVar[Mapping[str, str]] = {"name": "model"}

    model: str = Field(min_length=1)


class PullBody(NamedModel):
    stream: bool = True


class DeleteBody(NamedModel):
    force: bool = Field(False, description="Deletes the files even if other entries of the catalog use them.")


class PullLines(Framing[Download]):
    media_type = "application/x-ndjson"

    def __init__(self) -> None:
        self._last: Json = {"status": "pulling manifest"}

    def opening(self) -> str:
        return self.heartbeat()

    def frames(self, event: Download) -> str:
        before, self._last = self._last, _status(event) or self._last
        ending = _full_bar(before) if before.get("digest") != self._last.get("digest") else ""
        return "" if self._last == before else ending + self.heartbeat()

    def heartbeat(self) -> str:
        return to_json(self._last) + "\n"

    def closing(self) -> str:
        return _full_bar(self._last) + to_json(_SUCCESS) + "\n"

    def failure(self, error: LlamaserveError) -> str:
        return to_json(ollama_error(error)) + "\n"


def _full_bar(status: Json) -> str:
    """Progress is sampled, so a stage's end is seldom seen."""
    return to_json(status | {"completed": status["total"]}) + "\n" if "total" in status else ""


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
    news = service.library.pull(body.model)
    if body.stream:
        return Stream(news, PullLines())
    async with aclosing(news):
        async for _ in news:
            pass
    return _SUCCESS


async def delete(service: Service, body: DeleteBody) -> Result:
    """Delete what the server downloaded for a model. Own files are refused, and shared ones need `force`."""
    await service.library.delete(body.model, force=body.force)
    return _SUCCESS


async def create(service: Service, _: Body) -> Result:
    """Not offered: answers with how to write a preset in the catalog."""
    raise NotOffered(
        f"Models are not created through the API here. {_ADD_AN_ENTRY} an entry with the same `path` or `hf` and its "
        "own `system`, `sampling` or `adapters`. Entries for one file share its memory."
    )


async def copy(service: Service, _: Body) -> Result:
    """Not offered: answers with how to give a model another name."""
    raise NotOffered(f"Models are not copied here. {_ADD_AN_ENTRY} the new name to the model's `aliases`.")


async def push(service: Service, _: Body) -> Result:
    """Not offered: answers with how to share a model."""
    raise NotOffered(
        "Models are not pushed from here. `llamaserve pull MODEL` prints the path of its GGUF, which `hf upload` can "
        "publish on Hugging Face."
    )
