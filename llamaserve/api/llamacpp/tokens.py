"""llama-server's /tokenize and /detokenize."""

import asyncio

from pydantic import Field
from starlette.responses import Response

from llamaserve.api.encoding import to_json
from llamaserve.api.fields.body import Items, ModelField
from llamaserve.api.fields.raw_prompts import TokenId, detokenize_prompt
from llamaserve.api.http.route import Result
from llamaserve.core.errors import ReplyTooLarge
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.service.service import Service

_CHUNK = 2**15  # tokens, between which other requests get a turn


class TokenizeBody(ModelField):
    content: str = ""
    add_special: bool = Field(False, description="Add BOS, and EOS or SEP, where the model asks for them.")
    parse_special: bool = Field(True, description="Read a marker's name as that marker.")
    with_pieces: bool = False


class DetokenizeBody(ModelField):
    tokens: Items[TokenId] = Field([])


async def tokenize(service: Service, body: TokenizeBody) -> Result:
    """Turn text into token ids."""
    text = body.content if body.parse_special else Verbatim(body.content)
    prompt = Prompt((text,), add_bos=body.add_special, add_eos=body.add_special)
    model = body.model or None
    limit = service.settings.max_reply
    tokens = await service.tokenize(model, prompt, most=limit // 2 + 1)  # each takes a digit and a comma
    entries: dict[int, bytes] = {}  # each token's JSON, made once however often it comes
    encoded_chunks, size = [], 0
    for start in range(0, len(tokens), _CHUNK):
        chunk = tokens[start : start + _CHUNK]
        new = set(chunk) - entries.keys()
        if body.with_pieces and new:
            found = await service.detokenize(model, new)
            entries |= {token: to_json({"id": token, "piece": _text_or_bytes(found[token])}).encode() for token in new}
        else:
            entries |= {token: b"%d" % token for token in new}
        encoded_chunks.append(b",".join(map(entries.__getitem__, chunk)))
        size += len(encoded_chunks[-1]) + 1
        if size > limit:
            raise ReplyTooLarge(limit, "Send the text in parts")
        await asyncio.sleep(0)
    return Response(b'{"tokens":[%b]}' % b",".join(encoded_chunks), media_type="application/json")


async def detokenize(service: Service, body: DetokenizeBody) -> Result:
    """Turn token ids into text."""
    return {"content": await detokenize_prompt(service, body.model or None, body.tokens)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
