"""OpenAI's Responses API."""

from starlette.responses import Response

from llamaserve.api.fields.body import Body
from llamaserve.api.http.errors import HttpError
from llamaserve.api.http.route import Result, Route
from llamaserve.api.replies.writer import respond
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.api.responses.stored import NOT_KEPT, expand_stored_items, make_saver
from llamaserve.api.responses.writer import ResponseWriter
from llamaserve.service.service import Service


class ResponseId(Body):
    id: str


async def create_response(service: Service, body: ResponsesBody) -> Result:
    """Reply to input items, which may follow a stored response."""
    body = await expand_stored_items(body, service.responses, service.settings.max_body)
    writer = ResponseWriter(body, await make_saver(body, service.responses))
    return await respond(service, body.to_request(), writer, body.stream)


async def count_input_tokens(service: Service, body: ResponsesBody) -> Result:
    """Count the tokens of a response's input."""
    request = (await expand_stored_items(body, service.responses, service.settings.max_body)).to_request()
    return {"object": "response.input_tokens", "input_tokens": await service.count_tokens(request)}


async def get_response(service: Service, path: ResponseId) -> Result:
    """Give a stored response."""
    stored = service.responses.get(path.id)
    if not stored:
        raise HttpError(404, "response_not_found", f"There is no response {path.id!r:.100}. {NOT_KEPT}")
    return Response(stored.json, media_type="application/json")


async def delete_response(service: Service, path: ResponseId) -> Result:
    """Forget a stored response."""
    if not service.responses.delete(path.id):
        raise HttpError(404, "response_not_found", f"There is no response {path.id!r:.100}. {NOT_KEPT}")
    return {"id": path.id, "object": "response", "deleted": True}


ROUTES = (
    Route("POST", "/v1/responses", create_response, ResponsesBody),
    Route("POST", "/v1/responses/input_tokens", count_input_tokens, ResponsesBody),
    Route("GET", "/v1/responses/{id}", get_response, ResponseId),
    Route("DELETE", "/v1/responses/{id}", delete_response, ResponseId),
)
