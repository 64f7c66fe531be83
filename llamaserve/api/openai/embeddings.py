import base64
import struct
from collections.abc import Sequence

from llamaserve.api.encoding import numbers_response, warnings
from llamaserve.api.fields.embedding import EmbeddingsBody
from llamaserve.api.http.route import Result
from llamaserve.service.service import Service


def _base64(row: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode()


async def embed(service: Service, body: EmbeddingsBody) -> Result:
    """Turn texts into unit vectors."""
    encoded = await service.encode(body.to_request())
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
