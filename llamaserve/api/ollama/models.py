"""Ollama's routes that list, describe, pull and delete models, and what to do in place of its others."""

import hashlib

from llamaserve.api.encoding import Json, json_line, timestamp, to_json, without_nulls
from llamaserve.api.fields.body import Body, DeleteBody, ModelField, NamedModel
from llamaserve.api.http.errors import ollama_error
from llamaserve.api.http.route import Result, not_offered
from llamaserve.api.replies.writer import Framing, Stream
from llamaserve.core.errors import LlamaserveError
from llamaserve.registry.downloads.downloads import Download
from llamaserve.service.models.card import ModelCard
from llamaserve.service.overview import format_parameter_count
from llamaserve.service.progress import RequestProgress
from llamaserve.service.service import Service

_API_VERSION = "0.13.4"  # the oldest Ollama that Codex and Copilot both accept
_NEVER = "2999-01-01T00:00:00Z"
_PROGRESS_FIELDS = "state", "prompt_tokens", "cached_tokens", "read_tokens", "reply_tokens", "seconds", "seconds_left"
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


class ShowBody(ModelField):
    synonyms = NamedModel.synonyms


async def version(service: Service, _: Body) -> Result:
    """Give the version of Ollama's API that this server speaks."""
    return {"version": _API_VERSION}


async def tags(service: Service, _: Body) -> Result:
    """List the models, downloaded or not."""
    return {"models": [_entry(card) for card in await service.models.describe_all()]}


async def ps(service: Service, _: Body) -> Result:
    """List the loaded models, and how far their requests have come."""
    loaded = [card for card in await service.models.describe_all() if card.state == "loaded"]
    return {
        "models": [_entry(card) | _loaded_fields(card, service.running_requests(card.spec.name)) for card in loaded]
    }


async def show(service: Service, body: ShowBody) -> Result:
    """Describe one model."""
    card = await service.models.describe(body.model or None)
    return {
        "modified_at": timestamp(card.modified),
        "template": card.template,
        "system": card.spec.system or "",
        "parameters": _parameters(card),
        "details": _details(card),
        "model_info": _model_info(card),
        "capabilities": card.capabilities,
    }


def _parameters(card: ModelCard) -> str:
    """Returns the model's settings as a Modelfile has them, with a name and a value on each line."""
    spec = card.spec
    settings = without_nulls({"num_ctx": card.context, "num_predict": spec.max_tokens, "seed": spec.seed})
    settings |= spec.sampling.model_dump(exclude_unset=True)
    lines = [*settings.items(), *(("stop", text) for text in spec.stop)]
    return "\n".join(f"{name} {to_json(value)}" for name, value in lines)


def _entry(card: ModelCard) -> Json:
    name = card.spec.name
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(card.modified),
        "size": card.info.file_bytes if card.info else 0,
        # Apps use the digest as a key, and hashing the file would take minutes.
        "digest": hashlib.sha256(ascii((name, card.modified)).encode()).hexdigest(),
        "details": _details(card),
    }


def _loaded_fields(card: ModelCard, running: list[RequestProgress]) -> Json:
    return {
        "size": card.device_bytes + card.host_bytes,
        "size_vram": card.device_bytes,
        "context_length": card.context,
        "expires_at": timestamp(card.unloads_at) if card.unloads_at else _NEVER,
        "requests": card.requests,
        "running": [{name: getattr(progress, name) for name in _PROGRESS_FIELDS} for progress in running],
    }


def _details(card: ModelCard) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": format_parameter_count(card.info.parameters) if card.info and card.info.parameters else "",
        "quantization_level": card.info.quantization if card.info else "",
    }


def _model_info(card: ModelCard) -> Json:
    info = card.info
    fields = {
        "general.architecture": card.architecture,
        "general.basename": card.spec.name,
        "general.parameter_count": info.parameters if info else None,
        f"{card.architecture}.context_length": card.context,  # the one in use: apps size their history by it
        f"{card.architecture}.embedding_length": info.embedding_width if info else None,
    }
    return without_nulls(fields)


class PullBody(NamedModel):
    stream: bool = True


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
    if body.stream:
        return Stream(service.models.pull(body.model), PullLines())
    await service.models.download(body.model)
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
