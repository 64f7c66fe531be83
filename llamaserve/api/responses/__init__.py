"""OpenAI's Responses API, without stored state."""

from llamaserve.api.http.route import Result, Route
from llamaserve.api.replies.writer import respond
from llamaserve.api.responses.body import ResponsesBody
from llamaserve.api.responses.writer import ResponseWriter
from llamaserve.service.service import Service


async def create_response(service: Service, body: ResponsesBody) -> Result:
    """Reply to a conversation that is given whole, as input items."""
    return await respond(service.generate(body.to_request()), ResponseWriter(body), body.stream)


async def count_input_tokens(service: Service, body: ResponsesBody) -> Result:
    """Count the tokens of a response's input."""
    return {"object": "response.input_tokens", "input_tokens": await service.count_tokens(body.to_request())}


ROUTES = (
    Route("POST", "/v1/responses", create_response, ResponsesBody),
    Route("POST", "/v1/responses/input_tokens", count_input_tokens, ResponsesBody),
)
