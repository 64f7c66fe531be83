from pydantic import Field

from llamaserve.api.fields.body import Body, Items
from llamaserve.api.fields.raw_prompts import TokenId, spell
from llamaserve.api.http.route import Result
from llamaserve.core.jobs import Prompt, Verbatim
from llamaserve.service.service import Service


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
    tokens = await service.tokenize(body.model or None, prompt)
    if not body.with_pieces:
        return {"tokens": tokens}
    pieces = await service.pieces(body.model or None, tokens)
    return {"tokens": [{"id": token, "piece": _shown(piece)} for token, piece in zip(tokens, pieces, strict=True)]}


async def detokenize(service: Service, body: DetokenizeBody) -> Result:
    """Turn token ids into text."""
    return {"content": await spell(service, body.model or None, body.tokens)}


def _shown(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
