import asyncio

from pydantic import Field
from starlette.responses import Response

from llamaserve.api.encoding import to_json
from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import TokenId, detokenize_prompt
from llamaserve.api.http.route import Result
from llamaserve.core.errors import ReplyTooLarge
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.service.service import Service

_SLICE = 2**15  # tokens, between which other requests get a turn


class TokenizeBody(Body):
    model: str = ""
    content: str = ""
    add_special: bool = Field(False, description="Add BOS, and EOS or SEP, where the model asks for them.")
    parse_special: bool = Field(True, description="Read a marker's name as that marker.")
    with_pieces: bool = False


class DetokenizeBody(Body):
    model: str = ""
    tokens: Items[TokenId] = Field([])


async def tokenize(service: Service, body: TokenizeBody) -> Result:
    """Turn text into token ids."""
    text = body.content if body.parse_special else Verbatim(body.content)
    prompt = Prompt((text,), add_bos=body.add_special, add_eos=body.add_special)
    model, limit = body.model or None, service.settings.max_reply
    tokens = await service.tokenize(model, prompt, most=limit // 2 + 1)  # each takes a digit and a comma
    entries: dict[int, bytes] = {}  # each token's JSON, made once however often it comes
    pieces, size = [], 0
    for start in range(0, len(tokens), _SLICE):
        some = tokens[start : start + _SLICE]
        new = set(some) - entries.keys()
        if body.with_pieces and new:
            found = await service.pieces(model, new)
            entries |= {token: to_json({"id": token, "piece": _shown(found[token])}).encode() for token in new}
        else:
            entries |= {token: b"%d" % token for token in new}
        pieces.append(b",".join(map(entries.__getitem__, some)))
        if (size := size + len(pieces[-1]) + 1) > limit:
            raise ReplyTooLarge(limit, "Send the text in parts")
        await asyncio.sleep(0)
    return Response(b'{"tokens":[%b]}' % b",".join(pieces), media_type="application/json")


async def detokenize(service: Service, body: DetokenizeBody) -> Result:
    """Turn token ids into text."""
    return {"content": await detokenize_prompt(service, body.model or None, body.tokens)}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
