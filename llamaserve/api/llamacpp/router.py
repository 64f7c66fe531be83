"""The routes with which llama-server's router loads, unloads, downloads and deletes a model."""

from contextlib import aclosing

from pydantic import Field

from llamaserve.api.encoding import warnings
from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import NotOffered
from llamaserve.api.http.route import Result
from llamaserve.core.errors import LlamaserveError, UnknownModel
from llamaserve.service.service import Service

_SUCCESS = {"success": True}


class ModelName(Body):
    model: str = Field(min_length=1)


class UnloadBody(ModelName):
    def forbid_unloading(self, refusal: LlamaserveError) -> None:
        raise refusal


class DeleteQuery(ModelName):
    force: bool = Field(False, description="Deletes the files even if other entries of the catalog use them.")
    sidecar: str = Field("", description="Refused, since a model's files are deleted together.")


async def load(service: Service, body: ModelName) -> Result:
    """Load a model, and answer when it is ready."""
    return _SUCCESS | warnings(await service.load(body.model, body.notices()))


async def unload(service: Service, body: UnloadBody) -> Result:
    """Unload a model once its running replies have ended."""
    await service.unload(body.model)
    return _SUCCESS


async def download(service: Service, body: ModelName) -> Result:
    """Download a model of the catalog, or `owner/repo:QUANT`, and answer when it is on disk. Leaving stops it."""
    name = body.model
    try:
        await service.library.to_pull(name)
    except UnknownModel:
        if "/" not in name:
            raise
        name = f"hf.co/{name}"
    async with aclosing(service.library.pull(name)) as progress:
        async for _ in progress:
            pass
    return _SUCCESS | warnings(body.notices())


async def delete(service: Service, query: DeleteQuery) -> Result:
    """Delete what the server downloaded for a model."""
    if query.sidecar:
        raise NotOffered("A model's files are deleted together here. Leave out `sidecar` to delete them all.")
    await service.library.delete(query.model, force=query.force)
    return _SUCCESS
