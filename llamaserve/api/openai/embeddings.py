import base64
import struct
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from llamaserve.api.encoding import numbers_response, warnings
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import TokenId
from llamaserve.api.http.route import Result
from llamaserve.core.errors import InvalidRequest
from llamaserve.core.requests import EmbedRequest
from llamaserve.service.service import Service


class EmbeddingsBody(Body):
    model: str = ""
    input: str | Items[TokenId] | Items[str | Items[TokenId]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: bool | None = Field(None, description="Cut an input that is too long, in place of refusing it.")

    def inputs(self) -> Sequence[str | Sequence[int]]:
        if self.input == []:
            raise InvalidRequest("`input` is empty. Give a text or a list of texts.", "input")
        if isinstance(self.input, str):
            return [self.input]
        tokens = [item for item in self.input if isinstance(item, int)]
        return [tokens] if tokens else [item for item in self.input if not isinstance(item, int)]


def _base64(row: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()


async def embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn texts into unit vectors."""
    request = EmbedRequest(
        model=body.model or None,
        inputs=body.inputs(),
        dimensions=body.dimensions,
        truncate=body.truncate,
        notices=body.notices(),
    )
    encoded = await service.encode(request)
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": _base64(row) if body.encoding_format == "base64" else row,
        }
        for index, row in enumerate(encoded.rows)
    ]
    usage = {"prompt_tokens": encoded.tokens, "total_tokens": encoded.tokens}
    return await numbers_response(
        {"object": "list", "model": encoded.model, "data": data, "usage": usage, **warnings(encoded.notices)},
        encoded.rows,
    )
