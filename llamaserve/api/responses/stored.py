"""Keeps responses, and puts their items back where a request refers to them."""

import asyncio
import json
from collections.abc import Callable, Iterator

from llamaserve.api.encoding import Json, to_json
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.api.responses.items import ReferenceItem
from llamaserve.core.errors import InvalidRequest, LimitExceeded
from llamaserve.service.response_store import ResponseStore, StoredResponse

ID_LENGTH = 24  # of the random part that a response's id shares with those of its items

NOT_KEPT = (
    "A response is kept in memory until it is old, the store is full or the server stops, unless `store` is false."
)
_RESEND = "Send the whole conversation in `input`."


class PreviousResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"  # on which clients send the conversation again


async def expand_stored_items(body: ResponsesBody, store: ResponseStore, max_bytes: int) -> ResponsesBody:
    """Returns the body with its whole conversation in `input`. Its references may stand for `max_bytes` in all."""
    previous = body.previous_response_id
    references = [item.id for item in body.input if isinstance(item, ReferenceItem)]
    if not (previous or references):
        return body
    response_ids = {previous, *(f"resp_{id.partition('_')[2][:ID_LENGTH]}" for id in references)}
    looked_up = {id: store.get(id) for id in response_ids}
    found = {id: stored for id, stored in looked_up.items() if stored}
    if previous and previous not in found:
        message = f"Previous response with id {previous!r:.100} not found. {NOT_KEPT} {_RESEND}"
        raise PreviousResponseNotFound(message, "previous_response_id")
    items = _conversation_items(body, found, max_bytes)  # a generator, so it runs on the thread too
    return await asyncio.to_thread(lambda: ResponsesBody.parse(body.raw_json | {"input": list(items)}))


def _conversation_items(body: ResponsesBody, found: dict[str, StoredResponse], max_bytes: int) -> Iterator[Json]:
    """Yields the previous response's input and output, and then the body's items with each reference resolved."""
    outputs = {id: json.loads(stored.json)["output"] for id, stored in found.items()}
    by_id = {item["id"]: item for output in outputs.values() for item in output}
    if body.previous_response_id:
        yield from map(json.loads, found[body.previous_response_id].input)
        yield from outputs[body.previous_response_id]
    referred_bytes = 0
    for item, given in zip(body.input, body.raw_json["input"], strict=True):
        if not isinstance(item, ReferenceItem):
            yield given
        elif item.id not in by_id:
            raise InvalidRequest(f"Item with id {item.id!r:.100} not found. {NOT_KEPT} {_RESEND}", "input")
        else:
            referred_bytes += len(to_json(by_id[item.id]))
            if referred_bytes > max_bytes:  # or a small request could ask for any amount of text
                raise LimitExceeded(
                    f"The items that `input` refers to have more than {max_bytes} bytes, which is the limit "
                    "(max_body). Refer to fewer, or start the server with a higher LLAMASERVE_MAX_BODY.",
                    "input",
                )
            yield by_id[item.id]


async def make_saver(body: ResponsesBody, store: ResponseStore) -> Callable[[Json], bool]:
    """Returns a function that stores the finished response, and returns whether it did."""
    if not body.store:
        return lambda _: False
    items = await asyncio.to_thread(lambda: tuple(map(to_json, body.raw_json["input"])))

    def save(response: Json) -> bool:
        fields = tuple(f"{to_json(name)}:{to_json(value)}" for name, value in response.items())
        return store.put(response["id"], StoredResponse(fields, items))

    return save
